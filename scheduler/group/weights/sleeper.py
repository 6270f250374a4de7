"""Has the shards give back their memory, and follows the server until it is awake again.

awake -> drowsy -> falling -> asleep -> waking -> awake
                      ^------------------'  if the group cannot load
"""

import enum
from collections.abc import Iterator

from phalanx.errors import PhalanxError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Answer, FallAsleep, Send
from phalanx.scheduler.group.faults import LASTING, Fault
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import ShardView

ASLEEP = "The server is asleep, and takes requests again after POST /wake_up."
_MOST_CRASHES = 3
_RETURN_S = 5


class Wakefulness(enum.Enum):
    AWAKE = enum.auto()
    DROWSY = enum.auto()
    """New requests are refused, and the group still runs."""
    FALLING = enum.auto()
    ASLEEP = enum.auto()
    WAKING = enum.auto()


class Sleeper:
    def __init__(self, config: RecoveryConfig, roster: Roster) -> None:
        self.state = Wakefulness.AWAKE
        self.level = 0
        """The caller's, from when a sleep is answered until the server is ready again. Otherwise 0."""
        self.has_freed_all = False
        """Whether every shard had given back its memory when the last sleep was answered."""
        self._config = config
        self._roster = roster
        self._order = FallAsleep()
        self._since = 0.0
        self._crashes = 0
        self._failure: PhalanxError | None = None
        """Why the server could not wake. The caller is told once the memory is free again."""
        self._told: dict[ShardView, tuple[float, float]] = {}
        """For each shard, the `worker_since` of the last worker that was sent a Sleep, and when that was."""
        self._released: set[ShardView] = set()
        self._on_gpu: dict[ShardView, float] = {}
        """The `worker_since` of each worker that may have a CUDA context, which only its exit frees."""

    @property
    def is_down(self) -> bool:
        """Whether no group is to be formed."""
        return self.state in (Wakefulness.FALLING, Wakefulness.ASLEEP)

    @property
    def is_waking(self) -> bool:
        return self.state == Wakefulness.WAKING

    def begin(self, order: FallAsleep, now: float) -> None:
        """A server that is asleep already waits once more for the shards that were late."""
        self.state = Wakefulness.FALLING if self.is_down else Wakefulness.DROWSY
        self._order, self._since, self._failure = order, now, None

    def is_due(self, open_requests: int) -> bool:
        """Whether to end the group now."""
        return self.state == Wakefulness.DROWSY and not (open_requests and self._order.mode == "wait")

    def fall(self, now: float, failure: object = None) -> None:
        """Just before the group's teardown, or after it."""
        self.state, self._since, self._told, self._released = Wakefulness.FALLING, now, {}, set()
        self._failure = UnavailableError(f"The server could not wake, and sleeps on: {failure}") if failure else None
        self._on_gpu = {shard: shard.worker_since for shard in self._roster.shards if shard.gpu}

    def wake(self, now: float) -> None:
        self.state, self._since, self._crashes = Wakefulness.WAKING, now, 0

    def on_fault(self, fault: Fault, now: float) -> None:
        if self.is_waking:
            self._crashes += 1
            if fault.cause in LASTING or self._crashes >= _MOST_CRASHES:
                self.fall(now, fault)

    def woken(self, now: float) -> Iterator[Action]:
        self.state, self.level = Wakefulness.AWAKE, 0
        yield notes.Woke(after_s=round(now - self._since, 2))

    def advance(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """While there is no group. Every shard is kept started, so that waking needs only a load."""
        roster = self._roster
        yield from roster.check_idle(roster.members, epoch, now)
        for shard, worker_since in list(self._on_gpu.items()):
            if not shard.connected or shard.beat.exit or shard.worker_since != worker_since:
                del self._on_gpu[shard]
                shard.retry_at = 0
        yield from roster.start(roster.shards, epoch, now)
        for shard in roster.shards:
            if shard.is_up and shard.beat.worker.epoch == epoch:
                yield from self._release(shard, epoch, now)
        if self.state == Wakefulness.FALLING:
            yield from self._answer(now)

    def _release(self, shard: ShardView, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """A new worker is told too, because its service may hold weights."""
        worker_since, told_at = self._told.get(shard, (None, now))
        if worker_since != shard.worker_since:
            self._told[shard] = shard.worker_since, now
            yield Send(shard.index, pb.ControlRequest(epoch=epoch, sleep=pb.Sleep()))
            return
        if is_asleep := shard.beat.worker.is_asleep:
            self._released.add(shard)
        if shard in self._on_gpu if is_asleep else now - told_at > self._config.step_timeout_s:
            shard.written_off = shard.beat.worker_id
            shard.retry_at = now + (self._config.step_timeout_s if shard in self._on_gpu else 1)
            yield from self._roster.remove_worker(shard, epoch, now)

    def _answer(self, now: float) -> Iterator[Action]:
        roster = self._roster
        awaited = [
            shard
            for shard in roster.shards
            if shard.connected and (shard.gpu or shard.is_up or shard in roster.members)
        ]
        late = [shard.address for shard in awaited if shard not in self._released or shard in self._on_gpu]
        waited_s = now - self._since
        # A shard that has just died may be back in a moment, and its machine may still hold its weights.
        may_return = waited_s <= _RETURN_S and not all(member.connected for member in roster.members)
        if may_return or (late and waited_s <= self._config.start_timeout_s):
            return
        if late and not self._failure:
            self._failure = UnavailableError(f"The server is asleep, but {late[0]} has not given back its memory.")
        self.state, self.level, self.has_freed_all = Wakefulness.ASLEEP, self._order.level, not late
        if self._failure:
            yield notes.SleepTrouble(message=str(self._failure))
        else:
            yield notes.FellAsleep(after_s=round(waited_s, 2))
        yield Answer(self._failure or "")
