"""Which shard has which rank, which are standbys, and keeping all of them started."""

from collections.abc import Callable, Iterator, Sequence

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Connect, Disconnect, Send
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.shard_view import ShardView

_START_RETRY_S = 1
_STANDBY_RETRY_S = 2


class Roster:
    def __init__(self, config: Config, addresses: Sequence[str]) -> None:
        self._config = config
        self.shards = [ShardView(index, address) for index, address in enumerate(addresses)]
        self.members = self.shards[: config.tensor_parallel_size]
        """By rank."""
        self._complaints: dict[ShardView, Cause] = {}

    @property
    def standbys(self) -> list[ShardView]:
        return [shard for shard in self.shards if shard not in self.members]

    def promote(
        self, epoch: pb.Epoch, only_unconnected: bool, fits: Callable[[int, ShardView], bool]
    ) -> Iterator[Action]:
        """Gives idle standbys the ranks whose own shards have no started worker, or one that does not fit."""
        for rank, member in enumerate(self.members):
            is_usable = member.has_worker and member.state != "starting" and fits(rank, member)
            if member.connected and (only_unconnected or is_usable):
                continue
            if standby := next((s for s in self.standbys if s.is_in(pb.PHASE_IDLE, epoch) and fits(rank, s)), None):
                self.members[rank] = standby
                standby.gpu, member.gpu = member.gpu, ""
                yield notes.Promoted(rank=rank, pid=standby.beat.pid)

    def start(self, shards: Sequence[ShardView], epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Sees that each has a link and a worker."""
        for shard in shards:
            if now < shard.retry_at:
                continue
            if not shard.linked:
                shard.linked = True
                yield Connect(shard.index, epoch)
            elif shard.connected and shard.beat.exit:
                shard.retry_at = now + _START_RETRY_S
                yield Send(shard.index, pb.ControlRequest(epoch=epoch, start=pb.Start()))

    def remove_worker(self, shard: ShardView, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Has its service kill it, or drops the whole shard if the service does not answer."""
        if shard.lost or now - shard.heard_at > self._config.silence_limit_s:
            yield from self.drop(shard)
        elif not shard.beat.exit:
            yield Send(shard.index, pb.ControlRequest(epoch=epoch, kill=pb.Kill(worker_id=shard.beat.worker_id)))

    def drop(self, shard: ShardView) -> Iterator[Action]:
        shard.unlink()
        yield Disconnect(shard.index)

    def check_standbys(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """A standby's fault costs only the standby."""
        for shard in self.standbys:
            if shard.is_in(pb.PHASE_IDLE, epoch):
                self._complaints.pop(shard, None)
            fault = shard.fault(None, [epoch], self._config, now)
            late = shard.state == "starting" and now - shard.worker_since > self._config.start_timeout_s
            if not fault and late and shard.has_worker:
                fault = Fault(Cause.TIMED_OUT, None, f"its worker (pid {shard.beat.pid}) did not start in time")
            if not fault:
                # The kill may have been lost with the shard's place in the group.
                if shard.connected and not shard.has_worker and not shard.beat.exit and now >= shard.retry_at:
                    yield from self.drop(shard)
                continue
            if self._complaints.get(shard) != fault.cause:
                self._complaints[shard] = fault.cause
                yield notes.StandbyLost(message=f"A standby failed and will be replaced: {fault}")
            shard.written_off, shard.retry_at = shard.beat.worker_id, now + _STANDBY_RETRY_S
            yield from self.remove_worker(shard, epoch, now)
