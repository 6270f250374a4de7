"""Which versions of the weights a server has, which of them the ranks load, and who still needs the older one."""

from dataclasses import dataclass

from phalanx.scheduler.model import Model

_BOTH, _OLDER_ALONE, _CURRENT_ALONE = range(3)
"""What a group loads while calls use two versions, in the order in which it tries them."""


@dataclass(eq=False)
class WeightVersion:
    number: int
    source: Model | None = None
    """Finds its files. None for the version that the server started with."""
    id: str = ""
    """Empty until the ranks have read the files."""
    leases: int = 0


class WeightSets:
    """There are at most two versions, so `incoming` is set only while `older` is not."""

    def __init__(self, lease_timeout_s: float) -> None:
        self.current = WeightVersion(0)
        """New calls get this one. If it is not in `loaded`, they wait."""
        self.older: WeightVersion | None = None
        self.incoming: WeightVersion | None = None
        """The version that the ranks are staging."""
        self.loaded = [self.current]
        """What the group has in memory, or is loading. The newest comes first."""
        self.is_on_trial = False
        """`current` has never been loaded. If it cannot be, `older` comes back."""
        self.has_changed = False
        """Whether an update has ever been tried."""
        self._lease_timeout_s = lease_timeout_s
        self._last_number = 0
        self._is_older_used = False
        self._older_used_at = 0.0
        self._plan = _BOTH

    @property
    def all(self) -> list[WeightVersion]:
        return [version for version in (self.current, self.older, self.incoming) if version]

    @property
    def usable(self) -> list[WeightVersion]:
        """Those that a request may name. A version that has left this list never returns, except after a trial."""
        return [self.current, self.older] if self.older and self._is_older_used else [self.current]

    @property
    def must_reload(self) -> bool:
        """Whether the group has no room for `current`, and nothing needs what it has."""
        return self.current not in self.loaded and not self._is_older_used

    def observe(self, has_requests: bool, is_checked: bool, is_asleep: bool, now: float) -> None:
        """Takes whether the engine uses `older`, and whether that may be only for a canary.

        A lease alone keeps the version for a limited time, since its holder may be a frozen gateway.
        """
        if not (self.older and self._is_older_used):
            return
        if has_requests and not is_checked:
            self._older_used_at = now
        is_leased = self.older.leases > 0 and not is_asleep and now - self._older_used_at < self._lease_timeout_s
        self._is_older_used = has_requests or is_leased

    def receive(self, source: Model) -> None:
        self._last_number += 1
        self.incoming, self.has_changed = WeightVersion(self._last_number, source), True

    def switch(self, weights_id: str, is_loaded: bool, is_asleep: bool, now: float) -> None:
        """Makes `incoming` the current version."""
        assert self.incoming
        self.current, self.older, self.incoming = self.incoming, self.current, None
        self.current.id, self._is_older_used, self._older_used_at = weights_id, True, now
        self.is_on_trial = not (is_loaded or is_asleep)
        self._plan = _OLDER_ALONE if self.is_on_trial else _BOTH
        if is_loaded:
            self.loaded = [self.current, *self.loaded]

    def take_files(self) -> None:
        """Gives `current` the files of `incoming`, which has the same weights. No rank may have `current` in memory."""
        assert self.incoming
        self.current.number, self.current.source, self.incoming = self.incoming.number, self.incoming.source, None

    def switch_back(self) -> None:
        assert self.older
        self.current, self.older = self.older, None
        self.is_on_trial = self._is_older_used = False

    def drop_older(self) -> WeightVersion | None:
        """Returns the version, if nothing needs it any more."""
        older = self.older
        if not older or self._is_older_used or self.is_on_trial or self.loaded == [older]:
            return None
        self.older, self.loaded = None, [version for version in self.loaded if version is not older]
        return older

    def choose(self) -> None:
        """Sets `loaded` for a group that is about to load."""
        usable = self.usable
        self.loaded = (usable, usable[-1:], usable[:1])[self._plan]

    def load_less(self) -> bool:
        """After a group could not load its versions. Returns whether there is a smaller choice to try."""
        has_choice = len(self.usable) > 1 and self._plan < _CURRENT_ALONE
        self._plan = self._plan + 1 if has_choice else _BOTH
        return has_choice

    def served(self) -> WeightVersion | None:
        """Returns the version that calls still use, if the group has had to give it up."""
        self.is_on_trial &= self.current not in self.loaded
        lost = self.older if self._is_older_used and self.older not in self.loaded else None
        self._is_older_used &= not lost
        return lost
