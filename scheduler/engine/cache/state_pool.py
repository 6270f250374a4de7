"""The recurrent states of the ranks, and the prefix cache over those that have been saved."""

from collections import OrderedDict
from dataclasses import dataclass

from phalanx.protos import shard_pb2 as pb


@dataclass(eq=False, slots=True)
class SavedState:
    """What the recurrent layers had after `position` tokens. It never changes, so any sequence may go on from it."""

    position: int
    state: int | None
    """Where the ranks have it, or None once it has been evicted there."""
    is_valued: bool = False
    """Whether a later request is likely to want it. Other saved states are evicted first."""
    page: int | None = None
    """Where the mirror has it. It is set only once every rank has confirmed the copy."""
    key: bytes | None = None
    holders: int = 0
    """A holder keeps its page from eviction."""
    pins: int = 0
    """A pin is a hold that also keeps it on the ranks, because a step is about to read it."""
    was_retried: bool = False
    """Whether its copy to the mirror has failed, and was then queued again."""


class StatePool:
    """A state is free, or one sequence's own, or saved. A saved state that is not pinned gives way when none is free.

    So the prefix cache can never keep a sequence from running.
    """

    is_mirrored = False

    def __init__(self, size: int) -> None:
        self.size = size
        self.promised: dict[int, set[bytes]] = {}
        """By position, the keys of the states that the step being made will try to save."""
        self._free = list(reversed(range(size)))
        self._resident: dict[SavedState, None] = {}
        """The saved states that the ranks have."""
        self._evictable: OrderedDict[SavedState, None] = OrderedDict()
        """The least useful first."""
        self._by_key: dict[bytes, SavedState] = {}

    @property
    def cached(self) -> int:
        """The saved states on the ranks that no sequence is going on from."""
        return sum(not saved.pins for saved in self._resident)

    @property
    def used(self) -> int:
        return self.size - len(self._free) - self.cached

    @property
    def available(self) -> int:
        """How many states `take` can give without cancelling a copy to the mirror."""
        return len(self._free) + len(self._evictable)

    @property
    def has_spare(self) -> bool:
        """Whether `take` would evict nothing of value."""
        first = next(iter(self._evictable), None)
        return bool(self._free or (first and not (first.is_valued or first.holders)))

    def take(self) -> int:
        if not self._free:
            self._vacate(self._victim())
        return self._free.pop()

    def give_back(self, state: int) -> None:
        self._free.append(state)

    def save(self, state: int, position: int, is_valued: bool) -> SavedState:
        """Turns a sequence's own state into a saved one, which the caller has pinned."""
        saved = SavedState(position, state, is_valued, holders=1, pins=1)
        self._resident[saved] = None
        return saved

    def hold(self, saved: SavedState, pins: bool = False) -> None:
        saved.holders, saved.pins = saved.holders + 1, saved.pins + pins
        self._refresh(saved)

    def release(self, saved: SavedState, pins: bool = False) -> None:
        saved.holders, saved.pins = saved.holders - 1, saved.pins - pins
        self._refresh(saved)

    def find(self, key: bytes) -> SavedState | None:
        return self._by_key.get(key)

    def publish(self, saved: SavedState, key: bytes) -> None:
        """Offers a held state to the prefix cache."""
        if twin := self._by_key.get(key):
            twin.is_valued |= saved.is_valued
            self._refresh(twin)
        elif saved.state is not None or saved.page is not None:
            saved.key, self._by_key[key] = key, saved

    def evict(self, key: bytes) -> None:
        """Forgets a cached state whose contents are bad. A sequence that holds it keeps it."""
        if saved := self._by_key.pop(key, None):
            saved.key = None
            self._file(saved)

    def evict_all(self) -> None:
        for key in list(self._by_key):
            self.evict(key)

    def is_safe(self, saved: SavedState) -> bool:
        """Whether a sequence can count on going back to it."""
        return saved.state is not None

    def copy(self, saved: SavedState, instead_of: SavedState | None = None) -> None:
        """Has a pinned state copied to the mirror, if the pool has one. It may take the page of `instead_of`."""

    def restore(self, saved: SavedState, state: int) -> None:
        """Has the step being made bring back a saved state that only the mirror has."""
        raise AssertionError("Without a mirror, a pinned state is on the ranks")

    def plan(self, step: pb.StepRequest) -> None:
        """Ends the making of a step."""
        self.promised.clear()

    def _victim(self) -> SavedState:
        return next(iter(self._evictable))

    def _vacate(self, saved: SavedState) -> None:
        assert saved.state is not None
        self._free.append(saved.state)
        saved.state = None
        del self._resident[saved]
        self._evictable.pop(saved, None)
        self._file(saved)

    def _refresh(self, saved: SavedState) -> None:
        """Notes a use, which moves it in the order of eviction."""
        self._evictable.pop(saved, None)
        self._file(saved)

    def _file(self, saved: SavedState) -> None:
        """After any change to a saved state, frees it if nobody can find it, or lists it if it may be evicted."""
        if saved.state is None:
            if saved.key and saved.page is None:
                del self._by_key[saved.key]
                saved.key = None
        elif not (saved.holders or saved.key):
            self._vacate(saved)
        elif not saved.pins and saved not in self._evictable:
            self._evictable[saved] = None
            self._evictable.move_to_end(saved, last=saved.is_valued or bool(saved.holders))
