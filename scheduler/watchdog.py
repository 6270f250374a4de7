"""Decides when a group has stopped moving, and which rank holds it up."""

from collections.abc import Sequence

from phalanx.scheduler.faults import Cause, Fault
from phalanx.scheduler.shards import ShardView

_SLOWEST_STEP_MARGIN = 5


class Watchdog:
    """Any rank's progress counts for all, since a rank may be waiting for another's download or collective."""

    def __init__(self) -> None:
        self._progress: object = None
        self._moved_at = 0.0
        self._slowest_step_s = 0.0
        self._timing_epoch: int | None = None

    def stalled_s(self, task: object, members: Sequence[ShardView], now: float) -> float:
        """For how long neither the task in hand nor any rank's progress with it has changed."""
        statuses = [member.beat.worker for member in members]
        progress = task, [(s.phase, s.done, s.collectives, s.finished_step, s.compiling) for s in statuses]
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
        return now - self._moved_at

    def step_limit_s(self, least_s: float) -> float:
        return max(least_s, _SLOWEST_STEP_MARGIN * self._slowest_step_s)

    def step_stalled_s(self, epoch: int, step: int | None, members: Sequence[ShardView], now: float) -> float:
        """Like `stalled_s`, for the oldest step in flight. It learns how long a sound step can show no progress."""
        gap_s = now - self._moved_at
        stalled_s = self.stalled_s((epoch, step), members, now)
        if not stalled_s and self._timing_epoch == epoch:
            self._slowest_step_s = max(0.99 * self._slowest_step_s, gap_s)
        compiling = any(member.beat.worker.compiling for member in members)
        self._timing_epoch = epoch if step and not compiling else None
        return stalled_s if step else 0


def find_partition(members: Sequence[ShardView], silence_limit_s: float, now: float) -> Fault | None:
    cuts = [
        (rank, peer)
        for rank, member in enumerate(members)
        for peer, reached_at in member.reached_at.items()
        # A peer that the scheduler does not hear either is at fault itself, and is about to be found so.
        if now - reached_at > silence_limit_s and now - member.heard_at < silence_limit_s / 2
        if peer < len(members) and now - members[peer].heard_at < silence_limit_s / 2
    ]
    if not cuts:
        return None
    rank, peer = cuts[0]
    return Fault(Cause.PARTITIONED, None, f"rank {rank} cannot reach rank {peer} at {members[peer].address}")


def find_laggard(members: Sequence[ShardView]) -> int | None:
    """The one rank that has got least far, if there is one."""
    progress = [(member.beat.worker.collectives, member.beat.worker.finished_step) for member in members]
    return progress.index(min(progress)) if progress.count(min(progress)) == 1 else None
