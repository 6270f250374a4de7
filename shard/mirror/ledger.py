"""What a rank's own cache should hold: a digest of each slot, from when it was copied to the mirror or restored.

The digests are in the worker's memory. So damage to the mirror, or another rank's copy of the same head, can never be
taken for damage to this cache.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from phalanx.protos import BLOCK_SIZE


class SlotDigests:
    """The copier sets them, on a GPU from its own thread. They take memory only as they are set."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._values = np.zeros(blocks * BLOCK_SIZE, np.int64).data

    def set(self, slots: Sequence[int], digests: Sequence[int]) -> None:
        """`digests` are those of the slots' rows, as [heads, slots]."""
        values, count = self._values, len(slots)
        for index, slot in enumerate(slots):
            values[slot] = hash(tuple(digests[index::count]))

    def get(self, slots: Iterable[int]) -> list[int]:
        return [self._values[slot] for slot in slots]

    @staticmethod
    def of(digests: Sequence[int], count: int) -> list[int]:
        """What `get` would give after a `set` of these."""
        return [hash(tuple(digests[index::count])) for index in range(count)]


class Ledger:
    """Which slots have a digest that still holds. Only the compute thread uses it, in the order of the steps."""

    def __init__(self) -> None:
        self.checked: dict[int, int] = {}
        """For each block, how many of its first slots have a digest, or will once the copier has caught up."""
        self._earlier: dict[int, int] = {}
        """`checked` from earlier epochs. An aborted step may have written any slot that the scheduler did not keep."""
        self._unsettled: deque[tuple[int, set[int]]] = deque()
        """The steps that the copier has not finished, each with the blocks that it writes."""

    def begin_epoch(self) -> None:
        self._earlier |= self.checked
        self.checked = {}
        self._unsettled.clear()

    def on_restored(self, sound: Mapping[int, int], copied: Collection[int]) -> None:
        """`sound` has the slots that count of each block. A block that was not `copied` was still in the cache."""
        for block, slots in sound.items():
            self.checked[block] = slots if block in copied else min(slots, self._earlier.get(block, 0))

    def on_written(self, step: int, slots: Iterable[int]) -> set[int]:
        """The copier will take the digests of these slots. Returns their blocks."""
        checked, blocks = self.checked, set[int]()
        for slot in slots:
            blocks.add(block := slot // BLOCK_SIZE)
            # What follows is a wrong draft token's or an earlier owner's, perhaps of another shape.
            if (offset := slot % BLOCK_SIZE) <= checked.get(block, 0):
                checked[block] = offset + 1
        self._unsettled.append((step, blocks))
        return blocks

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.checked[block] = 0

    def on_copied(self, last_step: int, failed_steps: Collection[int]) -> None:
        for step, blocks in self._unsettled if failed_steps else ():
            if step in failed_steps:
                self.forget(blocks)
        while self._unsettled and self._unsettled[0][0] <= last_step:
            self._unsettled.popleft()

    def settled_slots(self, block: int) -> range:
        """The slots that must match their digests once the device has run the steps launched so far."""
        is_busy = any(block in blocks for _, blocks in self._unsettled)
        return range(block * BLOCK_SIZE, block * BLOCK_SIZE + (0 if is_busy else self.checked.get(block, 0)))
