"""The life of the group, as one state machine with no I/O and no clock of its own.

gathering -> loading -> joining -> serving
    ^            any of these -> tearing down -> stopped
    '--------------------------------'
"""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.device_limits import DeviceLimits, choose_limits
from phalanx.scheduler.group.drain import Drain
from phalanx.scheduler.group.events import Action, Event, Send, SetReady, Work
from phalanx.scheduler.group.fallbacks import Fallbacks
from phalanx.scheduler.group.faults import LASTING, SYMPTOMS, Cause, Fault
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.placement import Placement
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS, Restarts
from phalanx.scheduler.group.roster import Roster
from phalanx.scheduler.group.teardown import Teardown
from phalanx.scheduler.group.watchdog import Watchdog, find_partition
from phalanx.scheduler.model import Model

EXIT_CANNOT_START = 1
EXIT_GROUP_LOST = 3

_STANDBY_DELAY_S = 1
"""Starting a worker takes seconds of CPU, which the streams that have just resumed need more."""


class State(enum.Enum):
    GATHERING = enum.auto()
    LOADING = enum.auto()
    JOINING = enum.auto()
    SERVING = enum.auto()
    TEARING_DOWN = enum.auto()
    STOPPED = enum.auto()


_AWAITED = {State.GATHERING: pb.PHASE_IDLE, State.LOADING: pb.PHASE_LOADED, State.JOINING: pb.PHASE_READY}


class Lifecycle:
    def __init__(self, config: Config, run_id: str, addresses: Sequence[str], mirror_key: bytes = b"") -> None:
        self.state = State.GATHERING
        self.epoch = pb.Epoch(run_id=run_id, number=1)
        self.roster = Roster(config, addresses)
        self.model: Model | None = None
        self.fallbacks = Fallbacks()
        self.last_fault: Fault | None = None
        self.has_served = False
        self._config = config
        self._lineage = Lineage(config, mirror_key)
        self._formation = Formation(config, self.roster, self.fallbacks, self._lineage)
        self._failed_early = False
        self._work = Work(0, None, 0)
        self._takes_requests = False
        self._watchdog = Watchdog(config)
        self._drain = Drain(config)
        self._restarts = Restarts(config.max_restarts)
        self._entered_at = 0.0
        self._heartbeats_sent_at = 0.0
        self._teardown: Teardown | None = None
        self._awaits_blame = False
        self._cannot_start: Fault | None = None
        self._down_since = 0.0
        self._resume_at = 0.0

    @property
    def summary(self) -> str:
        """The state, as /status gives it."""
        if self.state == State.STOPPED or (self._teardown and not self._will_recover(self._teardown.fault)):
            return "stopping"
        if self.state == State.SERVING:
            return "draining" if self._drain.has_begun else "serving"
        return "recovering" if self.has_served else "starting"

    @property
    def placement(self) -> Placement | None:
        return self._formation.placement

    @property
    def limits(self) -> DeviceLimits:
        """Until the device is known, those of a CPU."""
        return self.placement.limits if self.placement else choose_limits(self._config)

    @property
    def open_fault(self) -> Fault | None:
        """What the group is being torn down for. The blame may still move."""
        return self._teardown.fault if self._teardown else None

    def on(self, event: Event, now: float, work: Work) -> list[Action]:
        if self.state == State.STOPPED:
            return []
        self._work, actions = work, self._settle(event, now)
        # Stamped as they are made, since one event can take the machine into another epoch.
        return [replace(a, epoch=self.epoch.number) if isinstance(a, notes.Note) else a for a in actions]

    def _settle(self, event: Event, now: float) -> Iterator[Action]:
        yield from self._take(event, now)
        before = None
        while before != self.state:
            before = self.state
            yield from self._advance(now)

    def _take(self, event: Event, now: float) -> Iterator[Action]:
        match event:
            case events.ModelFound(model):
                self.model = model
            case events.Heartbeat():
                (shard := self.roster.shards[event.shard]).hear(event, self._config, now)
                status = shard.beat.worker
                if status.failed_checks and status.epoch == self.epoch and shard in self.roster.members:
                    yield from self.fallbacks.hear(status, self.roster.members.index(shard))
            case events.Lost():
                self.roster.shards[event.shard].lost = event
            case events.CannotStart(detail):
                self._cannot_start = Fault(Cause.MISCONFIGURED, None, detail)
            case events.Stop():
                self._drain.signal(now)
                if not self._drain.hurry:
                    yield SetReady(False)
                    yield notes.Draining(open_requests=self._work.open_requests)
            case events.Blamed(guilty_id, is_search):
                self._restarts.failed(is_search, convicted=guilty_id is not None)
                yield from self._report(guilty_id, True, now)

    def _advance(self, now: float) -> Iterator[Action]:
        if self.state == State.STOPPED or self._awaits_blame:
            return
        yield from self._send_heartbeats(now)
        yield from self.roster.check_standbys(self.epoch, now)
        yield from self._limit_requests(now)
        if self._teardown:
            yield from self._teardown.advance(now, self._drain.hurry)
            if self._teardown.done:
                yield from self._judge(self._teardown.fault, now)
        elif fault := self._find_fault(now):
            yield from self._fence(fault, now)
        elif self._is_drained(now):
            yield from self._fence(None, now)
        else:
            try:
                yield from self._form(now)
            except ConfigError as error:
                yield from self._fence(Fault(Cause.MISCONFIGURED, None, str(error)), now)

    def _enter(self, state: State, now: float) -> None:
        self.state, self._entered_at = state, now

    # Forming a group

    def _form(self, now: float) -> Iterator[Action]:
        formation = self._formation

        def all_in(phase: pb.Phase) -> bool:
            return all(member.is_in(phase, self.epoch) for member in self.roster.members)

        if self.state == State.GATHERING and now >= self._resume_at:
            # At first the shards keep the order they were given in, unless one does not answer.
            if self.has_served or now > self._config.heartbeat_timeout_s:
                yield from self.roster.promote(self.epoch, not self.has_served, formation.fits)
            if self.model and all_in(pb.PHASE_IDLE):
                yield from formation.load(self.model, self.epoch)
                self._enter(State.LOADING, now)
            else:
                yield from self.roster.start(self.roster.shards, self.epoch, now)
        elif self.state == State.LOADING and self.model and all_in(pb.PHASE_LOADED) and formation.is_loaded:
            if formation.must_reload:
                yield from formation.load(self.model, self.epoch)
            else:
                yield from formation.join(self.epoch)
                self._enter(State.JOINING, now)
        elif self.state == State.JOINING and self.model and self.placement and all_in(pb.PHASE_READY):
            yield from self._serve(self.model, self.placement, now)
        elif self.state == State.SERVING and now - self._entered_at > _STANDBY_DELAY_S and not self._drain.has_begun:
            yield from self.roster.start(self.roster.standbys, self.epoch, now)

    def _serve(self, model: Model, placement: Placement, now: float) -> Iterator[Action]:
        self._enter(State.SERVING, now)
        num_blocks, lacks_graphs = self._formation.num_blocks, self.roster.members[0].beat.worker.lacks_graphs
        self._lineage.serve()
        mirror = self._lineage.plan
        yield events.OpenEpoch(self.epoch, num_blocks, placement.limits, lacks_graphs, model.rope_switch, mirror)
        if self.has_served:
            yield notes.Recovered(after_s=round(now - self._down_since, 2), open_requests=self._work.open_requests)
        else:
            self.has_served = self._takes_requests = True
            yield events.Refuse("")
            yield notes.Serving(
                device=placement.device,
                dtype=placement.dtype,
                after_s=round(now, 2),
                kv_blocks=placement.num_blocks,
                kv_mirror_blocks=min(mirror.pages, num_blocks),
            )
        yield SetReady(not self._drain.has_begun)

    # Watching it

    def _send_heartbeats(self, now: float) -> Iterator[Action]:
        """A heartbeat carries the epoch, so they are frequent while the group changes and rare while it serves."""
        config = self._config
        interval_s = config.scheduler_timeout_s / 15 if self.state == State.SERVING else config.tick_s
        if now - self._heartbeats_sent_at >= interval_s:
            self._heartbeats_sent_at = now
            yield from (Send(s.index, pb.ControlRequest(epoch=self.epoch)) for s in self.roster.shards if s.connected)

    def _find_fault(self, now: float) -> Fault | None:
        if self._cannot_start:
            return self._cannot_start
        members, config = self.roster.members, self._config
        faults = [fault for rank, m in enumerate(members) if (fault := m.fault(rank, [self.epoch], config, now))]
        if faults:
            return min(faults, key=lambda fault: fault.cause in SYMPTOMS)
        if self.state != State.GATHERING and (partition := find_partition(members, config.hearsay_limit_s, now)):
            return partition
        return self._find_stall(now)

    def _find_stall(self, now: float) -> Fault | None:
        if self.state == State.SERVING:
            return self._watchdog.find_stuck_step(self.epoch, self._work.oldest_step, self.roster.members, now)
        if now < self._resume_at:
            return None
        return self._watchdog.find_late_rank(self.epoch, _AWAITED[self.state], self.roster.members, now)

    def _limit_requests(self, now: float) -> Iterator[Action]:
        if self._takes_requests and self._drain.refuses_requests(now):
            self._takes_requests = False
            yield events.Refuse("The server is stopping.")
        if self.summary == "recovering" and now - self._down_since > (limit_s := self._config.recovery_timeout_s):
            reason = f"The shards did not recover within {limit_s:g} s of a fault: {self.last_fault}"
            yield events.FailRequests(reason, arrived_before=now - limit_s)

    def _is_drained(self, now: float) -> bool:
        drain = self._drain
        return drain.has_begun and (not self.has_served or drain.is_over(self._work.open_requests > 0, now))

    # Ending it

    def _fence(self, fault: Fault | None, now: float) -> Iterator[Action]:
        self._failed_early = self._work.oldest_step is not None and self._work.fruitful_steps < PROVEN_AFTER_STEPS
        if self.state == State.SERVING:
            self._down_since = now
            self._restarts.served(now - self._entered_at, self._work.fruitful_steps)
        old, self.epoch = self.epoch, pb.Epoch(run_id=self.epoch.run_id, number=self.epoch.number + 1)
        yield events.Fence()
        statuses = [member.beat.worker for member in self.roster.members]
        self.fallbacks.fence([status if status.epoch == old else pb.WorkerStatus() for status in statuses])
        repeated, timeout_s = self._restarts.failures > 0, self.limits.abort_timeout_s
        self._teardown = Teardown(self._config, self.roster, fault, old, self.epoch, repeated, timeout_s)
        self.last_fault = fault or self.last_fault
        self._enter(State.TEARING_DOWN, now)
        yield SetReady(False)
        yield notes.Fenced(level="info" if fault and self.has_served else "debug")
        yield from self._teardown.abort(now)

    def _will_recover(self, fault: Fault | None) -> bool:
        if not fault or self._drain.hurry or self._config.on_failure == "exit":
            return False
        return self.has_served or fault.cause not in LASTING or bool(self.fallbacks.suspect(fault))

    def _judge(self, fault: Fault | None, now: float) -> Iterator[Action]:
        """The group is gone. A kernel that was being checked may explain that, or else a request may."""
        yield notes.Gone(fault=fault)
        if not fault:
            if self._work.open_requests:
                yield notes.CutShort(open_requests=self._work.open_requests)
            yield from self._exit(0, "The server stopped before this request finished.")
            return
        self.last_fault = fault
        will_recover, is_explained = self._will_recover(fault), bool(self.fallbacks.suspect(fault))
        yield from self.fallbacks.blame(fault)
        if self._failed_early and fault.request_may_cause:
            self._lineage.distrust()
        if fault.request_may_cause and will_recover and not is_explained:
            self._awaits_blame = True
            yield events.Blame(str(fault))
        else:
            self._restarts.failed(is_explained, convicted=False)
            yield from self._report(None, will_recover, now)

    def _report(self, guilty_id: str | None, will_recover: bool, now: float) -> Iterator[Action]:
        assert self._teardown
        fault = self._teardown.fault
        assert fault
        details = {"epoch": self.epoch.number - 1, "guilty_request": guilty_id, "shards": self._teardown.ranks}
        self._teardown, self._awaits_blame = None, False
        if will_recover and not self._restarts.exhausted:
            yield events.Report(fault, "recovering", details)
            self._resume_at = now + self._restarts.backoff_s
            self._enter(State.GATHERING, now)
        else:
            yield events.Report(
                fault, f"exiting after {self._restarts.exhausted}" if will_recover else "exiting", details
            )
            code = EXIT_GROUP_LOST if self.has_served else EXIT_CANNOT_START
            yield from self._exit(code, f"The shards failed: {fault}")

    def _exit(self, code: int, reason: str) -> Iterator[Action]:
        self.state, self._teardown = State.STOPPED, None
        yield events.Refuse(reason)
        yield events.FailRequests(reason, arrived_before=math.inf)
        yield events.Exit(code)
