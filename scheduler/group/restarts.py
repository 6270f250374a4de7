"""How soon, and how often, a failed group is formed again."""

from phalanx.scheduler.group.faults import Cause, Fault

_PROVEN_AFTER_S = 10
PROVEN_AFTER_STEPS = 16
"""One step proves little: a group that crashes in every decode still delivers a token from each prefill."""
_BACKOFFS_S = (0.25, 0.5, 1, 2, 4, 8, 10)
_CONVICTIONS_IN_A_ROW = 8
"""Shards that crash on every request they are given are at fault themselves."""
_RELAPSE_INTERVALS = 30


class Restarts:
    def __init__(self, budget: int, check_interval_s: float = 0) -> None:
        self.failures = 0
        """Groups that have failed one after another, apart from those that a request may have crashed."""
        self._convictions = 0
        self._budget = budget
        self._relapse_s = _RELAPSE_INTERVALS * check_interval_s
        self._relapses: dict[tuple[Cause, int | None], tuple[int, float]] = {}
        """For each silent cause and rank, how many such faults have followed one another, and the time of the last."""

    @property
    def exhausted(self) -> str:
        """What has used the budget up; empty if nothing has."""
        if self._convictions >= _CONVICTIONS_IN_A_ROW:
            return f"{self._convictions} different requests in a row crashed the shards"
        for (cause, rank), (count, _) in self._relapses.items():
            if count > self._budget:
                return f"{count} faults of rank {rank} with the cause {cause} (--max-restarts)"
        return f"{self.failures} failures in a row (--max-restarts)" if self.failures > self._budget else ""

    @property
    def backoff_s(self) -> float:
        """The first restart is at once, since most faults are single and clients are waiting."""
        if (run := self.failures + self._convictions) < 2:
            return 0
        return _BACKOFFS_S[min(run - 2, len(_BACKOFFS_S) - 1)]

    def served(self, duration_s: float, fruitful_steps: int) -> None:
        """Resets the count of failures, if the group that has just ended had worked for a while."""
        if fruitful_steps >= PROVEN_AFTER_STEPS or duration_s > _PROVEN_AFTER_S:
            self.failures = self._convictions = 0

    def corrupted(self, fault: Fault, now: float) -> None:
        """A group delivers tokens until a check finds such a fault, so having worked for a while proves nothing."""
        count, last_at = self._relapses.get(key := (fault.cause, fault.rank), (0, now))
        self._relapses[key] = count + 1 if now - last_at <= self._relapse_s else 1, now

    def failed(self, suspected: bool, convicted: bool) -> None:
        """Finding a guilty request takes several failures, which must not add up to an exit."""
        if convicted:
            self.failures = 0
            self._convictions += 1
        elif not suspected:
            self.failures += 1
