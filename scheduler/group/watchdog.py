"""Decides when a group has stopped moving, and which rank holds it up."""

from collections.abc import Sequence

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.members.shard_view import ShardView

_SLOWEST_STEP_MARGIN = 5
_SLOWEST_STEP_HALF_LIFE_S = 600
"""The slowest step is forgotten by time, not by steps: thousands of quick decodes come between two long prefills."""


class Watchdog:
    """Any rank's progress counts for all, since a rank may be waiting for another's download or collective."""

    def __init__(self, config: RecoveryConfig) -> None:
        self._config = config
        self._progress: object = None
        self._moved_at = 0.0
        self._slowest_step_s = 0.0
        self._timing_epoch: int | None = None

    def find_stuck_step(
        self, epoch: pb.Epoch, step: int | None, members: Sequence[ShardView], now: float
    ) -> Fault | None:
        """Watches the oldest step in flight, and learns how long a healthy step can show no progress."""
        gap_s = now - self._moved_at
        stalled_s = self._stalled_s((epoch.number, step), members, now)
        if not stalled_s and self._timing_epoch == epoch.number:
            faded_s = self._slowest_step_s * 0.5 ** (gap_s / _SLOWEST_STEP_HALF_LIFE_S)
            # Part of the gap was the wait for a heartbeat to report the progress.
            self._slowest_step_s = max(faded_s, gap_s - self._config.heartbeat_interval_s)
        compiling = _is_compiling(members)
        self._timing_epoch = epoch.number if step and not compiling else None
        limit_s = max(self._config.step_timeout_s, _SLOWEST_STEP_MARGIN * self._slowest_step_s)
        if not step or stalled_s <= max(limit_s, self._config.start_timeout_s if compiling else 0):
            return None
        return Fault(Cause.STUCK, None, f"step {step} made no progress for {stalled_s:.1f} s")

    def find_late_rank(
        self, epoch: pb.Epoch, awaited: pb.Phase, members: Sequence[ShardView], now: float
    ) -> Fault | None:
        """Watches a group that is forming, while it waits for every rank to reach a phase."""
        joining, config = awaited == pb.PHASE_READY, self._config
        short = joining and not _is_compiling(members)
        flag, limit_s = ("join", config.join_timeout_s) if short else ("start", config.start_timeout_s)
        if self._stalled_s((epoch.number, pb.Phase.Name(awaited)), members, now) <= limit_s:
            return None
        late = [rank for rank, member in enumerate(members) if not member.is_in(awaited, epoch)]
        if not late:
            rank, doing = None, "fetching the model's tokenizer"
        elif joining and len(late) > 1:
            # Every rank waits for the slowest, so being late proves nothing.
            rank, doing = None, "joining"
        else:
            rank, doing = late[0], f"{members[late[0]].state} ({members[late[0]].address})"
        return Fault(Cause.TIMED_OUT, rank, f"no progress for {limit_s:g} s (--{flag}-timeout) while {doing}")

    def _stalled_s(self, task: object, members: Sequence[ShardView], now: float) -> float:
        """For how long neither the task in hand nor any rank's progress with it has changed."""
        statuses = [member.beat.worker for member in members]
        progress = task, [(s.phase, s.done, s.collectives, s.finished_step, s.compiling) for s in statuses]
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
        return now - self._moved_at


def _is_compiling(members: Sequence[ShardView]) -> bool:
    return any(member.beat.worker.compiling for member in members)


def find_partition(members: Sequence[ShardView], limit_s: float, now: float) -> Fault | None:
    cuts = [
        (rank, peer)
        for rank, member in enumerate(members)
        for peer, reached_at in member.reached_at.items()
        # If the scheduler cannot hear the peer either, the peer is at fault, and its own deadline will show that.
        if now - reached_at > limit_s and now - member.heard_at < limit_s / 2
        if peer < len(members) and now - members[peer].heard_at < limit_s / 2
        # A complaint that was made before a paused peer woke does not count.
        if member.heard_at > members[peer].woke_at
    ]
    if not cuts:
        return None
    rank, peer = cuts[0]
    return Fault(Cause.PARTITIONED, None, f"rank {rank} cannot reach rank {peer} at {members[peer].address}")


def find_laggard(members: Sequence[ShardView]) -> int | None:
    """The rank that is behind all others, if there is exactly one. Idle ranks hold nobody up."""
    if all(member.state == "idle" for member in members):
        return None
    progress = [(member.beat.worker.collectives, member.beat.worker.finished_step) for member in members]
    return progress.index(min(progress)) if progress.count(min(progress)) == 1 else None
