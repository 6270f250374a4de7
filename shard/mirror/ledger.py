"""What a rank's own cache should hold: a digest of each slot, from when it was copied to the mirror or restored.

The digests are in the worker's memory. So damage to the mirror, or another rank's copy of the same head, can never be
taken for damage to this cache.

A CPU's step pushes this code out of the processor's caches, after which it runs ten times slower. So a step only adds
to a queue, and many steps are entered at once.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from phalanx.protos import BLOCK_SIZE


class SlotDigests:
    """They take memory only as they are set."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.queued: deque[tuple[Sequence[int], list[int]]] = deque()
        """Slots, and their rows' digests as [heads, slots]. A GPU's copier adds to it from its own thread."""
        self._values = np.zeros(blocks * BLOCK_SIZE, np.int64).data

    def enter(self) -> None:
        values = self._values
        for _ in range(len(self.queued)):
            slots, digests = self.queued.popleft()
            for slot, value in zip(slots, self.of(digests, len(slots)), strict=True):
                values[slot] = value

    def get(self, slots: Iterable[int]) -> list[int]:
        self.enter()
        return [self._values[slot] for slot in slots]

    @staticmethod
    def of(digests: list[int], slots: int) -> list[int]:
        """Each slot's digest, from those of its rows."""
        return list(map(hash, zip(*[digests[at : at + slots] for at in range(0, len(digests), slots)], strict=True)))


class Ledger:
    """Which slots have a digest that still holds. Only the compute thread uses it, in the order of the steps."""

    def __init__(self) -> None:
        self.queued: list[tuple[int, Sequence[int], Sequence[int]]] = []
        """Steps to enter, each with the slots that it wrote, and those that the copier takes the digests of."""
        self.copied_step = 0
        """The last step that the copier has finished. `on_not_copied` must have had those that failed."""
        self._checked: dict[int, int] = {}
        self._earlier: dict[int, int] = {}
        """`checked` from earlier epochs. An aborted step may have written any slot that the scheduler did not keep."""
        self._unsettled: deque[tuple[int, set[int]]] = deque()
        """The steps that the copier has not finished, each with the blocks that it writes."""
        self._fresh: set[int] = set()

    @property
    def checked(self) -> Mapping[int, int]:
        """For each block, how many of its first slots have a digest, or will once the copier has caught up."""
        self.enter()
        return self._checked

    def take_fresh(self) -> set[int]:
        """The blocks that were written, or copied from the mirror, since the last call."""
        self.enter()
        fresh, self._fresh = self._fresh, set()
        return fresh

    def begin_epoch(self) -> None:
        self._earlier |= self.checked
        self._checked, self.copied_step = {}, 0
        self._unsettled.clear()

    def on_restored(self, sound: Mapping[int, int], copied: Collection[int]) -> None:
        """`sound` has the slots that count of each block. A block that was not `copied` was still in the cache."""
        self.enter()
        self._fresh.update(copied)
        for block, slots in sound.items():
            self._checked[block] = slots if block in copied else min(slots, self._earlier.get(block, 0))

    def on_not_copied(self, steps: Collection[int]) -> None:
        self.enter()
        self.forget([block for step, blocks in self._unsettled if step in steps for block in blocks])

    def forget(self, blocks: Iterable[int]) -> None:
        self.enter()
        self._checked |= dict.fromkeys(blocks, 0)

    def settled_slots(self, block: int) -> range:
        """The slots that must match their digests once the device has run the steps launched so far."""
        count = self.checked.get(block, 0)
        is_busy = any(block in blocks for _, blocks in self._unsettled)
        return range(block * BLOCK_SIZE, block * BLOCK_SIZE + (0 if is_busy else count))

    def enter(self) -> None:
        checked = self._checked
        for step, written, copied in self.queued:
            blocks = set[int]()
            for slot in copied:
                blocks.add(block := slot // BLOCK_SIZE)
                # What follows is a wrong draft token's or an earlier owner's, perhaps of another shape.
                if (offset := slot % BLOCK_SIZE) <= checked.get(block, 0):
                    checked[block] = offset + 1
            # These have no page.
            checked |= dict.fromkeys({slot // BLOCK_SIZE for slot in written} - blocks, 0)
            self._fresh |= blocks
            self._unsettled.append((step, blocks))
        self.queued.clear()
        while self._unsettled and self._unsettled[0][0] <= self.copied_step:
            self._unsettled.popleft()
