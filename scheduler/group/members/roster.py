"""Which shard has which rank, which are standbys, and keeping all of them started."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, Connect, Disconnect, Send
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.members.shard_view import ShardView

_START_RETRY_S = 1
_STANDBY_RETRY_S = 2
_LONGEST_HOLD_S = 600
_HOLD_FORGOTTEN_S = 1800

Seats = list[ShardView | None]
"""For each rank of the full group, its shard. A smaller group numbers its ranks without the gaps."""


class Vacancy(NamedTuple):
    holder: ShardView
    """The shard that had the seat last."""
    address: str
    reason: str


class Holds:
    """How long a shard or a GPU that has failed must look healthy before the group grows back onto it.

    Growing pauses every stream, and so would the next loss. Each failure therefore doubles the wait.
    """

    def __init__(self, first_s: float) -> None:
        self._first_s = first_s
        self._holds: dict[Hashable, tuple[float, float]] = {}
        """For each shard or GPU, the length of its hold and the time of its last failure."""

    def strike(self, key: Hashable, now: float) -> None:
        hold_s, struck_at = self._holds.get(key, (0, -math.inf))
        # Even with --grow-after 0, a shard that keeps failing must not be tried in a loop.
        longer_s = min(max(2 * hold_s, 1), _LONGEST_HOLD_S) if now - struck_at < _HOLD_FORGOTTEN_S else 0
        self._holds[key] = max(longer_s, self._first_s), now

    def clear(self, key: Hashable) -> None:
        self._holds.pop(key, None)

    def left_s(self, key: Hashable, well_since: float, now: float) -> float:
        hold_s, struck_at = self._holds.get(key, (0, -math.inf))
        return max(max(well_since, struck_at) + hold_s - now, 0)


class Roster:
    def __init__(self, config: RecoveryConfig, addresses: Sequence[str], full_size: int) -> None:
        self._config = config
        self._indices = itertools.count()
        self.shards = [ShardView(next(self._indices), address) for address in addresses]
        self.members = self.shards[:full_size]
        """The shards of the present group, by rank."""
        self.seats: Seats = [*self.members]
        self.vacancies: dict[int, Vacancy] = {}
        self.holds = Holds(config.grow_after_s)
        self._complaints: dict[ShardView, Cause] = {}

    @property
    def standbys(self) -> list[ShardView]:
        return [shard for shard in self.shards if shard not in self.members]

    def find(self, index: int) -> ShardView:
        return next(shard for shard in self.shards if shard.index == index)

    def named(self, address: str) -> ShardView | None:
        return next((shard for shard in self.shards if shard.address == address), None)

    def add(self, address: str) -> ShardView:
        self.shards.append(shard := ShardView(next(self._indices), address))
        return shard

    def remove(self, shard: ShardView) -> Iterator[Action]:
        if shard.linked:
            yield from self.drop(shard)
        self.shards.remove(shard)
        self.holds.clear(shard)
        self._complaints.pop(shard, None)

    def reseat(self, seats: Seats) -> list[ShardView]:
        """Call this only between epochs. Returns the members that lose their seats."""
        for seat, (old, new) in enumerate(zip(self.seats, seats, strict=True)):
            if new:
                self.vacancies.pop(seat, None)
            elif old:
                self.vacancies[seat] = Vacancy(old, old.address, old.trouble)
        unseated = [member for member in self.members if member not in seats]
        self.seats, self.members = [*seats], [shard for shard in seats if shard]
        for shard in unseated:
            shard.gpu = ""
        return unseated

    def restore_seats(self) -> None:
        """Before the first group loads, gives shards the seats and GPUs that an earlier scheduler left them with.

        That is where each rank's weights still are. The order of addresses says nothing once a standby has stepped in.
        """
        claims = [(shard.beat.last_seat, shard) for shard in self.shards if not (shard.lost or shard.is_leaving)]
        claims.sort(key=lambda claim: (claim[0].run_started_at, claim[0].epoch))
        latest = {claim.rank: shard for claim, shard in claims if claim.size == len(self.seats)}
        if self.vacancies or not latest:
            return
        seats = [*self.seats]
        for rank, shard in latest.items():
            if shard in seats:
                seats[seats.index(shard)] = seats[rank]
            seats[rank], shard.gpu = shard, shard.beat.last_seat.gpu
        self.reseat(seats)

    def start(self, shards: Sequence[ShardView], epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Opens a link to each shard that has none, and starts a worker on each shard whose worker has exited."""
        for shard in shards:
            if now < shard.retry_at or shard.is_leaving:
                continue
            if not shard.linked:
                shard.linked = True
                yield Connect(shard.index, epoch, shard.address)
            elif shard.connected and shard.beat.exit:
                shard.retry_at = now + _START_RETRY_S
                yield Send(shard.index, pb.ControlRequest(epoch=epoch, start=pb.Start()))

    def warm_standbys(self, model_type: str, epoch: pb.Epoch) -> Iterator[Action]:
        for shard in self.standbys:
            if shard.is_in(pb.PHASE_IDLE, epoch) and shard.warmed_at != shard.worker_since:
                shard.warmed_at = shard.worker_since
                yield Send(shard.index, pb.ControlRequest(epoch=epoch, warm=pb.Warm(model_type=model_type)))

    def remove_worker(self, shard: ShardView, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Has the shard's service kill the worker, or drops the whole shard if the service does not answer."""
        if shard.lost or now - shard.heard_at > self._config.silence_limit_s:
            yield from self.drop(shard)
        elif not shard.beat.exit:
            yield Send(shard.index, pb.ControlRequest(epoch=epoch, kill=pb.Kill(worker_id=shard.beat.worker_id)))

    def write_off(self, standby: ShardView, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Ends the standby's worker, which frees its memory. The standby gets a new worker a little later."""
        standby.written_off, standby.retry_at, standby.gpu = standby.beat.worker_id, now + _STANDBY_RETRY_S, ""
        yield from self.remove_worker(standby, epoch, now)

    def reject(self, standby: ShardView, fault: Fault, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        standby.trouble = fault.detail
        if standby not in self._complaints:
            self.holds.strike(standby, now)
        if self._complaints.get(standby) != fault.cause:
            self._complaints[standby] = fault.cause
            who = "A sleeping shard" if standby in self.members else "A standby"
            yield notes.StandbyLost(message=f"{who} failed and will be replaced: {fault}")
        yield from self.write_off(standby, epoch, now)

    def drop(self, shard: ShardView) -> Iterator[Action]:
        shard.unlink()
        yield Disconnect(shard.index)

    def dismiss(self, shard: ShardView, now: float) -> Iterator[Action]:
        """Lets go of a shard that was told to stop. The scheduler soon reconnects, in case the shard is restarted."""
        shard.retry_at = now + _START_RETRY_S
        self.holds.strike(shard, now)
        yield from self.drop(shard)

    def check_idle(self, shards: Sequence[ShardView], epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """Replaces the faulty workers of shards that are in no group: standbys, and all shards during a sleep."""
        for shard in shards:
            if shard.beat.stopping:
                yield from self.dismiss(shard, now)
                continue
            if shard.is_in(pb.PHASE_IDLE, epoch):
                self._complaints.pop(shard, None)
            fault = shard.fault(None, [epoch], self._config, now)
            late = shard.state == "starting" and now - shard.worker_since > self._config.start_timeout_s
            if not fault and late and shard.has_worker:
                fault = Fault(Cause.TIMED_OUT, None, f"its worker (pid {shard.beat.pid}) did not start in time")
            if fault:
                yield from self.reject(shard, fault, epoch, now)
            # A written-off worker is still there: its Kill may have been lost when the shard left the group.
            elif shard.connected and not shard.has_worker and not shard.beat.exit and now >= shard.retry_at:
                yield from self.drop(shard)
