"""A planned change of members, while its newcomers load and the old group still serves."""

from collections.abc import Iterator, Mapping

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.members.roster import Roster, Seats
from phalanx.scheduler.group.members.seating import filled
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.members.verification import ask_to_verify
from phalanx.scheduler.group.watchdog import Watchdog
from phalanx.scheduler.model import Model


class Change:
    def __init__(
        self, config: Config, roster: Roster, formation: Formation, seats: Seats, gpus: Mapping[ShardView, str]
    ) -> None:
        self.seats = seats
        self.gpus = {shard: gpu for shard, gpu in gpus.items() if shard not in roster.members}
        """Those of the newcomers."""
        self.is_prepared = False
        self.refusal = ""
        """Why the change cannot be made, if a shard that it needs could no longer load the weights."""
        self._config = config
        self._roster = roster
        self._formation = formation
        self._watchdog = Watchdog(config)
        self._loading: list[ShardView] = []
        self._verifying: list[ShardView] = []
        self._number = 0
        self._began_at = 0.0

    def begin(self, model: Model, epoch: pb.Epoch, number: int, now: float) -> Iterator[Action]:
        members, busy = filled(self.seats), {member.gpu for member in self._roster.members if member.gpu}
        try:
            loads = self._formation.plan(model, members, self.gpus)
        except ConfigError as error:
            for shard in self.gpus:
                yield from self._roster.reject(shard, Fault(Cause.MISCONFIGURED, None, str(error)), epoch, now)
            return
        self._number, self._began_at = number, now
        for shard, load in zip(members, loads, strict=True):
            # One that takes over a leaver's GPU must wait for its memory.
            if shard in self.gpus and load.slice.gpu not in busy:
                shard.gpu, load.ahead = load.slice.gpu, number
                self._loading.append(shard)
                yield Send(shard.index, pb.ControlRequest(epoch=epoch, load=load))
        if model.pin_key and self._formation.placement:
            # These load only after the old group has dropped its slices, when a refusal could no longer be undone.
            present = self._roster.members
            kept = [
                new for old, new in zip(present, members, strict=False) if old is new and len(present) == len(members)
            ]
            self._verifying = [shard for shard in members if shard not in (*kept, *self._loading)]
            yield from ask_to_verify(self._config, model, self._formation.placement, self._verifying, epoch, number)

    def advance(self, epoch: pb.Epoch, now: float) -> Iterator[Action]:
        """A newcomer that is rejected here has cost the group nothing."""
        assert self._formation.placement
        late = [shard for shard in self._loading if shard.beat.worker.prepared != self._number]
        faults = {}
        if late and (stall := self._watchdog.find_late_rank(epoch, pb.PHASE_LOADED, late, now)):
            faults[late[0]] = Fault(stall.cause, None, stall.detail)
        ours = self._formation.placement.weights_id
        for shard in self._loading:
            if shard not in late and (found := shard.beat.worker.weights_id) not in ("", ours):
                detail = f"{shard.address} has the weights {found}, and the group has {ours}; give it the same files"
                faults[shard] = Fault(Cause.MISCONFIGURED, None, detail)
        for shard, fault in faults.items():
            yield from self._roster.reject(shard, fault, epoch, now)
        for shard in self._verifying:
            if (status := shard.beat.worker).verified != self._number:
                late.append(shard)
                if now - self._began_at > self._config.recovery.start_timeout_s:
                    self.refusal = f"{shard.address} did not verify its weights within --start-timeout"
            elif status.files_problem:
                self.refusal = f"{shard.address} could not load its new slice. {status.files_problem}"
        self.is_prepared = bool(self._number) and not (late or faults or self.refusal)
