"""Carries out what each step says about the mirror. It has no torch and no I/O, so the simulation runs it too."""

import time
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb


class Turn(NamedTuple):
    """A rank's place among the ranks that share its mirror. They divide the pages among themselves by it."""

    place: int
    ranks: int

    @classmethod
    def of(cls, rank: int, mirror_ids: Sequence[str]) -> "Turn":
        """Ranks on another machine have another mirror, which needs every page too."""
        sharers = [other for other, its_id in enumerate(mirror_ids) if its_id == mirror_ids[rank]]
        return cls(sharers.index(rank), len(sharers))

    def has(self, page: int) -> bool:
        return page % self.ranks == self.place


ALONE = Turn(0, 1)


class Copier(Protocol):
    """Moves blocks and states between this rank's cache and the mirror. A *place* is page * BLOCK_SIZE + offset."""

    def restore(self, blocks: Sequence[int], pages: Sequence[int], shapes: Sequence[int]) -> Mapping[int, int]:
        """Steps that are launched after this see the blocks. `shapes` has their shapes, or is empty if all are 0.

        Returns the blocks in which a slot fails its checksum, each with the offset of the first such slot.
        """

    def restore_states(self, states: Sequence[int], pages: Sequence[int]) -> Sequence[int]:
        """The same for states. Several may come from one page. Returns the pages that fail their checksums."""

    def save(
        self, step: int, slots: Sequence[int], places: Sequence[int], states: Mapping[int, int], shapes: Sequence[int]
    ) -> None:
        """Called for every step, in order, once it has been launched. The copy may be made later.

        `states` has the page of each state to copy. `shapes` is as for `restore`, with an entry for each slot.
        A place is -1 if it is another rank's turn to write it.
        """

    def progress(self) -> tuple[int, list[int]]:
        """The last step that the copier has finished, and the steps since the last call that it could not copy."""

    def stragglers(self) -> list[int]:
        """The earlier epochs whose workers can still write to the mirror."""


_Outcome = tuple[list[int], float, list[int], Sequence[int]]
"""For a step's response: the stragglers, the time of the restore, and the damaged pages of blocks and of states."""


class _Restored(NamedTuple):
    pages: dict[int, int]
    copied: set[int]
    """The blocks that the cache lacked."""
    first_failed: Mapping[int, int]


class Mirror:
    """Lasts as long as the cache. It knows which blocks the cache has; only the scheduler knows which are valid."""

    def __init__(self) -> None:
        self.used_pages = 0
        """One more than the highest page that a step has named."""
        self._in_cache: set[int] = set()
        self._epoch = 0
        """The last epoch that this cache was a part of."""
        self._copier: Copier | None = None
        self._page_of: dict[int, int] = {}
        self._shape_of: dict[int, int] = {}
        """The blocks whose shape is not 0."""
        self._turn = ALONE
        self._findings: deque[_Outcome] = deque()
        self._restored: _Restored | None = None
        """From `before` until `after`."""

    def carry_on(self, epoch: int, kept_epoch: int) -> None:
        """A shard that sat an epoch out may come back with its worker, whose blocks have long had other contents."""
        if not 0 < kept_epoch <= self._epoch:
            self._in_cache.clear()
        self._epoch = epoch

    def use(self, copier: Copier | None, turn: Turn = ALONE) -> None:
        """Sets the copier for the steps of one epoch. The rank writes only the pages of its turn, and restores any."""
        self._copier, self._turn, self._page_of, self._shape_of = copier, turn, {}, {}
        self._findings.clear()
        self._restored = None

    def before(self, step: pb.StepRequest) -> None:
        if not (copier := self._copier):
            return
        stragglers, restore_s = copier.stragglers(), 0.0
        damaged_states: Sequence[int] = ()
        if self._shape_of or step.block_shapes:
            self._reshape(step)
        if step.fetched_blocks:
            self._in_cache.difference_update(array("i", step.fetched_blocks))
        if step.restores:
            started, pages = time.monotonic(), _pairs(step.restores)
            first_failed: Mapping[int, int] = {}
            if lacking := [block for block in pages if block not in self._in_cache]:
                first_failed = copier.restore(lacking, [pages[block] for block in lacking], self._shapes(lacking))
                restore_s = time.monotonic() - started
            self._assign(pages)
            self._restored = _Restored(pages, set(lacking), first_failed)
        if step.state_restores:
            # No rank is taken to have a state already, since an aborted step may have overwritten it.
            started, pages = time.monotonic(), _pairs(step.state_restores)
            damaged_states = copier.restore_states(list(pages), list(pages.values()))
            restore_s += time.monotonic() - started
        if step.pages:
            self._assign(_pairs(step.pages))
        if self._restored:
            # If the epoch ends before the scheduler hears of the damage, the next restore must find it again.
            self._in_cache.difference_update(self._restored.first_failed)
        self._findings.append((stragglers, restore_s, [], damaged_states))

    def after(self, step: pb.StepRequest, written: Sequence[int]) -> None:
        """`written` are the slots of the step's tokens, in all cache groups."""
        if not self._copier:
            return
        if restored := self._restored:
            self._restored = None
            self._judge(restored, written)
        page_of, whole = self._page_of, dict.fromkeys(array("i", step.saves))
        slots = [slot for slot in written if page_of.get(block := slot // BLOCK_SIZE, -1) >= 0 and block not in whole]
        for block in whole:
            slots += range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
        self._on_written(step.step, written, slots)
        places = [page_of[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE for slot in slots]
        if self._turn.ranks > 1:
            places = [place if self._turn.has(place // BLOCK_SIZE) else -1 for place in places]
        states = _pairs(step.state_saves) if step.state_saves else {}
        self._copier.save(step.step, slots, places, states, self._shapes(slot // BLOCK_SIZE for slot in slots))

    def report(self, response: pb.StepResponse) -> None:
        """Adds the mirror's progress to the response to the oldest unanswered step."""
        if not self._copier:
            return
        stragglers, response.restore_s, damaged_pages, damaged_states = self._findings.popleft()
        response.mirrored_step, unmirrored = self._progress(self._copier)
        if stragglers or unmirrored:
            response.stragglers.extend(stragglers)
            response.unmirrored_steps.extend(unmirrored)
        if damaged_pages or damaged_states:
            response.damaged_pages.extend(damaged_pages)
            response.damaged_state_pages.extend(damaged_states)

    def _judge(self, restored: _Restored, written: Sequence[int]) -> None:
        """A sequence runs in the step that restores its blocks, so its context ends where that step begins to write.

        Only the slots before there must pass. The rest may be unwritten, or torn by a writer that was killed.
        """
        sound = dict.fromkeys(restored.pages, BLOCK_SIZE)
        for slot in written:
            if (block := slot // BLOCK_SIZE) in sound:
                sound[block] = min(sound[block], slot % BLOCK_SIZE)
        _, _, damaged_pages, _ = self._findings[-1]
        for block, offset in restored.first_failed.items():
            if offset < sound[block]:
                damaged_pages.append(restored.pages[block])
            else:
                self._in_cache.add(block)
        self._on_restored(sound, restored.copied)

    def _on_restored(self, sound: Mapping[int, int], copied: set[int]) -> None:
        """`sound` has each block that a step restored, with the number of its slots that count."""

    def _on_written(self, step: int, written: Sequence[int], copied: Sequence[int]) -> None:
        """`copied` are the slots that the copier is about to be given."""

    def _progress(self, copier: Copier) -> tuple[int, list[int]]:
        return copier.progress()

    def _reshape(self, step: pb.StepRequest) -> None:
        for block in array("i", step.restores + step.pages)[::2]:
            self._shape_of.pop(block, None)
        self._shape_of |= _pairs(step.block_shapes)

    def _shapes(self, blocks: Iterable[int]) -> Sequence[int]:
        return [self._shape_of.get(block, 0) for block in blocks] if self._shape_of else ()

    def _assign(self, pages: dict[int, int]) -> None:
        """A block that is named has just been restored, or is written by this epoch's steps before any reads it."""
        self._page_of |= pages
        self.used_pages = max(self.used_pages, max(pages.values()) + 1)
        self._in_cache.update(pages)


def _pairs(packed: bytes) -> dict[int, int]:
    values = array("i", packed)
    return dict(zip(values[::2], values[1::2], strict=True))
