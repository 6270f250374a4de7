"""The mirror's copies of saved states, which are all that is left of the states after a fault.

An aborted step may have overwritten any running state, also on a rank that survived. So no rank's states are trusted in
the next epoch, and a change of size has nothing to renumber. The pages are also a second tier of the prefix cache: a
saved state that the ranks have evicted is still a hit while it has a page.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Collection

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.cache.mirror import pack_pairs
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.cache.state_pool import SavedState, StatePool

_MOST_COPIED_BYTES = 1 << 30
"""A rank's share of one step."""


class MirroredStatePool(StatePool):
    """A state stays on the ranks until its copy is confirmed, because a GPU copies it some steps later."""

    is_mirrored = True

    def __init__(self, size: int, pages: Pages, state_bytes: int) -> None:
        super().__init__(size)
        self.state_bytes = state_bytes
        """The size of a state on one rank."""
        self.used_pages = 0
        self._pages = pages
        self._copying: dict[SavedState, None] = {}
        """The states that are queued or unconfirmed."""
        self._queued: dict[SavedState, SavedState | None] = {}
        """The states that no step copies yet, each with a state whose page it may take."""
        self._unconfirmed: deque[tuple[int, SavedState, int]] = deque()
        """Each copy's step, state and page. The page is not reused until then, since a slow rank may still write it."""
        self._unmirrored_steps: set[int] = set()
        self._spare: OrderedDict[SavedState, None] = OrderedDict()
        """The states that have a page and no holder, the least useful first."""
        self._restores: list[tuple[int, int, SavedState]] = []
        """For the step being made: each state, and the page and the saved state that it is restored from."""
        self._restored: dict[int, list[tuple[int, int, SavedState]]] = {}
        """The same for each step in flight, with the index of a sequence in the step in place of its state."""

    @property
    def is_behind(self) -> bool:
        """Whether steps with no tokens would let the mirror get more states."""
        return bool(self._copying)

    def is_safe(self, saved: SavedState) -> bool:
        return saved.page is not None or saved in self._copying

    def copy(self, saved: SavedState, instead_of: SavedState | None = None) -> None:
        if not self.is_safe(saved):
            self._copying[saved], self._queued[saved] = None, instead_of

    def restore(self, saved: SavedState, state: int) -> None:
        assert saved.page is not None
        self._restores.append((state, saved.page, saved))

    def take_page(self) -> int | None:
        """Between steps, takes a page for a fetch. No step in flight restores from it."""
        in_use, passed = {page for restores in self._restored.values() for _, page, _ in restores}, []
        while (page := self._find_page(None)) is not None and page in in_use:
            passed.append(page)
        for each in passed:
            self._pages.give_back(each)
        return page

    def adopt(self, key: bytes, page: int, position: int) -> None:
        """Caches a page that was fetched."""
        saved, self.used_pages = SavedState(position, None, is_valued=True, page=page), self.used_pages + 1
        self.publish(saved, key)
        self._file(saved)

    def plan(self, step: pb.StepRequest) -> None:
        super().plan(step)
        saves, most = array("i"), max(_MOST_COPIED_BYTES // self.state_bytes, 1)
        while self._queued and len(saves) < 2 * most:
            saved = next(iter(self._queued))
            if (page := self._find_page(self._queued.pop(saved))) is None:
                del self._copying[saved]
                self._file(saved)
            else:
                assert saved.state is not None
                saves.extend((saved.state, page))
                self._unconfirmed.append((step.step, saved, page))
        step.state_saves = saves.tobytes()
        if restores := self._restores:
            step.state_restores = pack_pairs({state: page for state, page, _ in restores})
            readers = {state: index for index, state in enumerate(array("i", step.state_sources))}
            self._restored[step.step] = [(readers[state], page, saved) for state, page, saved in restores]
            self._restores = []

    def restored_from(self, number: int, pages: Collection[int]) -> dict[int, SavedState]:
        """What a step in flight restored from these pages, by the index of the sequence that went on from it."""
        return {index: saved for index, page, saved in self._restored.get(number, ()) if page in pages}

    def confirm(self, number: int, results: Collection[pb.StepResponse]) -> None:
        """Takes every rank's answer to the step being committed."""
        self._restored.pop(number, None)
        last = min(number, *(result.mirrored_step for result in results))
        self._unmirrored_steps.update(step for result in results for step in result.unmirrored_steps)
        if not self._pages.keep_barred({epoch for result in results for epoch in result.stragglers}):
            self._unmirrored_steps.add(number)
        while self._unconfirmed and self._unconfirmed[0][0] <= last:
            step, saved, page = self._unconfirmed.popleft()
            # A state that was evicted before this may have been overwritten before it was copied.
            if saved.state is None or step in self._unmirrored_steps:
                self._pages.give_back(page)
            else:
                saved.page, self.used_pages = page, self.used_pages + 1
            self._copying.pop(saved, None)
            # A mirror that keeps failing must not hold ever more states, and copy them in every step. So only a pinned
            # state, which a planned change waits for, is tried more than twice.
            is_owed = saved.pins or (saved.holders and not saved.was_retried)
            if is_owed and saved.page is None and saved.state is not None:
                saved.was_retried = True
                self.copy(saved)
            self._file(saved)
        self._unmirrored_steps = {step for step in self._unmirrored_steps if step > last}

    def rewind(self, epoch: int) -> None:
        """Ends an epoch. Only states with a page are left. Every sequence must then give back its own states."""
        endangered = [page for _, _, page in self._unconfirmed]
        self._pages.bar(epoch, set(endangered))
        for page in endangered:
            self._pages.give_back(page)
        self._unconfirmed.clear()
        self._restored.clear()
        self._unmirrored_steps.clear()
        for saved in list(self._resident):
            self._vacate(saved)

    def resize(self, size: int) -> None:
        """Between epochs, when every state is free."""
        assert len(self._free) == self.size
        self.size, self._free = size, list(reversed(range(size)))

    def _victim(self) -> SavedState:
        """A copy is cancelled only so that a sequence can run, and first one that no sequence counts on."""
        if self._evictable:
            return super()._victim()
        return min((saved for saved in self._copying if not saved.pins), key=lambda saved: saved.holders)

    def _vacate(self, saved: SavedState) -> None:
        self._copying.pop(saved, None)
        self._queued.pop(saved, None)
        super()._vacate(saved)

    def _refresh(self, saved: SavedState) -> None:
        self._spare.pop(saved, None)
        super()._refresh(saved)

    def _file(self, saved: SavedState) -> None:
        if saved.page is not None and not saved.holders:
            if not saved.key:
                self._free_page(saved)
            elif saved not in self._spare:
                self._spare[saved] = None
                self._spare.move_to_end(saved, last=saved.is_valued)
        if saved not in self._copying or not (saved.holders or saved.key):
            super()._file(saved)

    def _find_page(self, older: SavedState | None) -> int | None:
        while (page := self._pages.take()) is None:
            if self._spare:
                donor = next(iter(self._spare))
            elif older and older.page is not None and older.holders == 1 and not older.pins:
                # Otherwise a sequence would stay with its first saved state for as long as the mirror is full.
                donor = older
            else:
                return None
            self._free_page(donor)
            self._file(donor)
        return page

    def _free_page(self, saved: SavedState) -> None:
        assert saved.page is not None
        self._pages.give_back(saved.page)
        self._spare.pop(saved, None)
        saved.page, self.used_pages = None, self.used_pages - 1
