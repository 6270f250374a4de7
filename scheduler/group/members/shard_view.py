"""What the scheduler has heard from each shard, and what follows: its faults, its GPU, and advice for operators."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.events import Heartbeat, Lost
from phalanx.scheduler.group.faults import Cause, Fault

_FAILURES = {
    pb.Failure.KIND_DEVICE: Cause.DEVICE_ERROR,
    pb.Failure.KIND_PEER_LOST: Cause.PEER_LOST,
    pb.Failure.KIND_CONFIG: Cause.MISCONFIGURED,
    pb.Failure.KIND_OPTIONAL_HEAD: Cause.MISCONFIGURED,
    pb.Failure.KIND_DAMAGED_WEIGHTS: Cause.DAMAGED_WEIGHTS,
    pb.Failure.KIND_DAMAGED_CACHE: Cause.DAMAGED_CACHE,
}


@dataclass(eq=False)
class ShardView:
    index: int
    address: str
    linked: bool = False
    """A link is open, or being opened."""
    lost: Lost | None = None
    beat: pb.ControlResponse = field(default_factory=pb.ControlResponse)
    """The latest heartbeat of the present link. Its worker_id is 0 until there is one."""
    heard_at: float = 0
    woke_at: float = 0
    """When a heartbeat last ended a silence."""
    alive_at: float = 0
    worker_since: float = 0
    reached_at: dict[int, float] = field(default_factory=dict)
    """For each rank that this shard cannot reach, when it last could."""
    written_off: int = 0
    """The id of the last worker that the scheduler has given up on. That worker's exit is not a new fault."""
    warmed_at: float = -1
    """The `worker_since` of the last worker that was sent a Warm."""
    pinned_at: float = -1
    """The `worker_since` of the last worker that was sent a Verify as a standby."""
    gpu: str = ""
    slice: pb.Slice = field(default_factory=pb.Slice)
    """What it was last told to load."""
    retry_at: float = 0
    well_since: float = 0
    """Since when the shard's worker has been up."""
    is_drained: bool = False
    is_slow: bool = False
    """Whether its worker computes several times more slowly than is usual for its rank."""
    trouble: str = ""
    """Why the shard last lost its rank or its worker, or could not have a rank."""

    @property
    def connected(self) -> bool:
        return self.linked and self.beat.worker_id > 0

    @property
    def has_worker(self) -> bool:
        return self.connected and not self.beat.exit and self.beat.worker_id > self.written_off

    @property
    def is_up(self) -> bool:
        return self.has_worker and not self.lost and self.phase != "starting"

    @property
    def is_leaving(self) -> bool:
        return self.is_drained or self.beat.stopping

    def hear(self, heartbeat: Heartbeat, config: RecoveryConfig, now: float) -> None:
        beat = heartbeat.response
        if now - self.heard_at > config.hearsay_limit_s / 2:
            self.woke_at = now
        if not self.is_up or beat.worker_id != self.beat.worker_id:
            self.well_since = now
        if beat.stopping:
            self.trouble = "it was told to stop"
        if not self.connected:
            self.heard_at = now
            self.written_off = beat.worker_id if beat.exit else 0
        if beat.worker_id != self.beat.worker_id:
            self.worker_since = self.alive_at = now
            self.is_slow = False
        if beat.responsive:
            self.alive_at = now
        self.reached_at = {rank: self.reached_at.get(rank, self.heard_at) for rank in beat.unreachable_ranks}
        self.address, self.beat, self.heard_at = heartbeat.address, beat, now

    def unlink(self) -> None:
        self.linked, self.lost, self.beat, self.reached_at = False, None, pb.ControlResponse(), {}

    def is_in(self, phase: pb.Phase, epoch: pb.Epoch) -> bool:
        status = self.beat.worker
        return self.has_worker and not self.lost and status.phase == phase and status.epoch == epoch

    def fault(self, rank: int | None, epochs: list[pb.Epoch], config: RecoveryConfig, now: float) -> Fault | None:
        """This shard's own fault, if any. A failure that it reports counts only if it is from one of `epochs`."""
        status, is_news = self.beat.worker, self.connected and self.beat.worker_id > self.written_off
        reported = None
        if is_news and status.HasField("failure") and (status.epoch in epochs or self.beat.exit):
            failure = status.failure
            reported = Fault(_FAILURES.get(failure.kind, Cause.EXCEPTION), rank, failure.message, failure.traceback)
            if reported.cause != Cause.PEER_LOST:
                return reported
        if is_news and self.beat.exit:
            return Fault(
                Cause.EXITED, rank, f"its worker (pid {self.beat.pid}) {self.beat.exit}", signalled=self.beat.signalled
            )
        if self.lost:
            return Fault(self.lost.cause, rank, self.lost.detail)
        if self.connected and now - self.heard_at > config.silence_limit_s:
            detail = f"no heartbeat from {self.address} for {now - self.heard_at:.1f} s; it is frozen or cut off"
            return Fault(Cause.UNREACHABLE, rank, detail)
        # If heartbeats are late too, it is not yet known that the worker alone is silent.
        limit_s = config.hearsay_limit_s
        if is_news and now - self.alive_at > limit_s and self.heard_at - self.alive_at > limit_s / 2:
            detail = f"its worker (pid {self.beat.pid}) has been frozen for {now - self.alive_at:.1f} s"
            return Fault(Cause.FROZEN, rank, detail, signalled=self.beat.signalled)
        return reported

    @property
    def state(self) -> str:
        if self.lost or not self.connected:
            return "connecting" if self.linked and not self.lost else "lost"
        return "exited" if self.beat.exit else self.phase

    @property
    def phase(self) -> str:
        """What the shard's worker was last heard to be doing."""
        return pb.Phase.Name(self.beat.worker.phase or pb.PHASE_STARTING).removeprefix("PHASE_").lower()

    def describe(self) -> dict[str, Any]:
        status = self.beat.worker
        described = {"pid": self.beat.pid or None, "address": self.address, "state": self.state}
        if self.is_leaving:
            described["leaving"] = True
        if self.is_slow:
            described["slow"] = True
        if status.total and self.state in ("downloading", "loading"):
            described["progress"] = f"{status.done / status.total:.0%}"
        return described

    def advise(self, is_known: bool, problem: str) -> str:
        """What an operator can do about this missing shard. `problem` keeps it out although its worker is up."""
        another = "another shard with `phalanx shards add ADDRESS`"
        if not is_known or self.is_drained:
            return f"Attach {another}."
        if not self.connected:
            return f"Start the shard at {self.address} again, or attach {another}."
        if not self.is_up:
            return "Wait: its worker is being started."
        if problem:
            return f"It cannot rejoin, because {problem}. Put that right, or attach {another}."
        return "Wait: it is back."


@dataclass(frozen=True)
class Missing:
    """What an operator is told about a rank that has no shard."""

    rank: int
    """The rank in the full group."""
    address: str
    reason: str
    left_s: float | None
    then: str
    """What happens after `left_s`, or what happens meanwhile if `left_s` is None."""
    advice: str

    def __str__(self) -> str:
        outlook = self.then.capitalize() if self.left_s is None else f"In {self.left_s:.0f} s {self.then}"
        return f"Rank {self.rank} ({self.address}) is missing: {self.reason}. {outlook}. {self.advice}"


def assign_gpus(members: Sequence[ShardView], barred: Collection[str] = (), busy: Collection[str] = ()) -> list[str]:
    """Each member's GPU, or "" if none is left for it.

    Members keep the GPUs that they have. Of the rest, the member that sees the fewest GPUs chooses first. A `busy` GPU
    is taken only if there is no other.
    """
    seen = [[gpu for gpu in member.beat.worker.machine.gpus if gpu not in barred] for member in members]
    gpus = [""] * len(members)
    for rank in sorted(range(len(members)), key=lambda r: (members[r].gpu not in seen[r], len(seen[r]))):
        choices = sorted(seen[rank], key=lambda gpu: (gpu != members[rank].gpu, gpu in busy))
        gpus[rank] = next((gpu for gpu in choices if gpu not in gpus), "")
    return gpus
