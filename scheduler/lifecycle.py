"""The life of the group, as one state machine with no I/O and no clock of its own.

gathering -> loading -> joining -> serving
    ^            any of these -> tearing down -> stopped
    '--------------------------------'
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import replace

from phalanx.errors import ConfigError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler import events, placement, replacements
from phalanx.scheduler.config import Config
from phalanx.scheduler.crash_report import describe_steps
from phalanx.scheduler.device_limits import DeviceLimits, choose_limits
from phalanx.scheduler.drain import Drain
from phalanx.scheduler.engine import Engine, Step
from phalanx.scheduler.events import Action, Event, Exit, Note, Report, Send, SetReady
from phalanx.scheduler.fallbacks import Fallbacks
from phalanx.scheduler.faults import LASTING, SYMPTOMS, Cause, Fault
from phalanx.scheduler.model import Model
from phalanx.scheduler.restarts import Restarts
from phalanx.scheduler.roster import Roster
from phalanx.scheduler.shards import ShardView
from phalanx.scheduler.teardown import Teardown
from phalanx.scheduler.watchdog import Watchdog, find_partition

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
    def __init__(self, config: Config, run_id: str, addresses: Sequence[str], engine: Engine) -> None:
        self.state = State.GATHERING
        self.epoch = pb.Epoch(run_id=run_id, number=1)
        self.roster = Roster(config, addresses)
        self.model: Model | None = None
        self.placement: placement.Placement | None = None
        self.fallbacks = Fallbacks()
        self.last_fault: Fault | None = None
        self.has_served = False
        self._config = config
        self._engine = engine
        self._watchdog = Watchdog(config)
        self._drain = Drain(config)
        self._restarts = Restarts(config.max_restarts)
        self._entered_at = 0.0
        self._heartbeats_sent_at = 0.0
        self._teardown: Teardown | None = None
        self._abandoned: list[Step] = []
        self._cannot_start: Fault | None = None
        self._fallbacks_sent = self._num_blocks = 0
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
    def limits(self) -> DeviceLimits:
        """Until the device is known, those of a CPU."""
        return self.placement.limits if self.placement else choose_limits(self._config)

    @property
    def open_fault(self) -> Fault | None:
        """What the group is being torn down for. The blame may still move."""
        return self._teardown.fault if self._teardown else None

    def on(self, event: Event, now: float) -> list[Action]:
        if self.state == State.STOPPED:
            return []
        # Stamped as they are made, since one event can take the machine into another epoch.
        return [replace(a, epoch=self.epoch.number) if isinstance(a, Note) else a for a in self._settle(event, now)]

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
                self._engine.rope_switch = model.rope_switch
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
                    yield Note("drain", "Stopping", fields={"open_requests": len(self._engine.sequences)})

    def _advance(self, now: float) -> Iterator[Action]:
        if self.state == State.STOPPED:
            return
        yield from self._send_heartbeats(now)
        yield from self.roster.check_standbys(self.epoch, now)
        self._limit_requests(now)
        if self._teardown:
            yield from self._teardown.advance(now, self._drain.hurry)
            if self._teardown.done:
                yield from self._report(self._teardown, now)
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
        members, config = self.roster.members, self._config

        def all_in(phase: pb.Phase) -> bool:
            return all(member.is_in(phase, self.epoch) for member in members)

        if self.state == State.GATHERING and now >= self._resume_at:
            # At first the shards keep the order they were given in, unless one does not answer.
            if self.has_served or now > config.heartbeat_timeout_s:
                yield from self.roster.promote(self.epoch, not self.has_served, self._fits)
            if not self.model or not all_in(pb.PHASE_IDLE):
                yield from self.roster.start(self.roster.shards, self.epoch, now)
                return
            if not self.placement:
                self.placement = placement.place(config, self.model, members)
                yield from (Note("placement", warning, "warning") for warning in self.placement.warnings)
            yield from self._load(self.model, self.placement, now)
        elif self.state == State.LOADING and self.model and self.placement and all_in(pb.PHASE_LOADED):
            if any(member.beat.worker.fallback_count < self._fallbacks_sent for member in members):
                return
            if len(self.fallbacks.kernels) > self._fallbacks_sent:
                yield from self._load(self.model, self.placement, now)
                return
            self.placement = placement.agree_on_weights(self.placement, members)
            if not self.placement.num_blocks:
                self.placement = placement.size_cache(config, self.placement, members)
                yield from (Note("placement", warning, "warning") for warning in self.placement.warnings)
            self._num_blocks = replacements.blocks_that_fit(config, self.placement, members)
            if self._num_blocks < self.placement.num_blocks:
                fields = {"kv_blocks": self._num_blocks, "before": self.placement.num_blocks}
                yield Note("placement", "A replacement has less memory, so the KV cache is smaller", "warning", fields)
            self._enter(State.JOINING, now)
            yield Note("join", "Joining the group", "debug")
            rendezvous = members[0].beat.worker.rendezvous
            join = pb.Join(rendezvous=rendezvous, num_blocks=self._num_blocks, graphs=self.fallbacks.graphs)
            yield from (Send(member.index, pb.ControlRequest(epoch=self.epoch, join=join)) for member in members)
        elif self.state == State.JOINING and self.placement and all_in(pb.PHASE_READY):
            yield from self._serve(self.placement, now)
        elif self.state == State.SERVING and now - self._entered_at > _STANDBY_DELAY_S and not self._drain.has_begun:
            yield from self.roster.start(self.roster.standbys, self.epoch, now)

    def _fits(self, rank: int, shard: ShardView) -> bool:
        return not (self.placement and replacements.misfit(self._config, self.placement, rank, shard))

    def _load(self, model: Model, settled: placement.Placement, now: float) -> Iterator[Action]:
        members, fallbacks = self.roster.members, self.fallbacks.kernels
        loads = placement.plan_loads(self._config, model, settled, members, fallbacks)
        replacements.check_members(self._config, settled, members)
        self._fallbacks_sent = len(fallbacks)
        self._enter(State.LOADING, now)
        yield Note("load", "Loading the model", "debug")
        for member, load in zip(members, loads, strict=True):
            member.gpu = load.slice.gpu
            yield Send(member.index, pb.ControlRequest(epoch=self.epoch, load=load))

    def _serve(self, settled: placement.Placement, now: float) -> Iterator[Action]:
        self._enter(State.SERVING, now)
        limits, lacks_graphs = settled.limits, self.roster.members[0].beat.worker.lacks_graphs
        self._engine.open_epoch(self.epoch, self._num_blocks, limits.max_step_tokens, limits.max_seqs, lacks_graphs)
        if self.has_served:
            fields = {"after_s": round(now - self._down_since, 2), "open_requests": len(self._engine.sequences)}
            yield Note("serve", "Recovered", fields=fields)
        else:
            self._engine.refusal = ""
            fields = {"after_s": round(now, 2), "kv_blocks": settled.num_blocks}
            yield Note("serve", "Serving", fields={"device": settled.device, "dtype": settled.dtype, **fields})
        self.has_served = True
        yield SetReady(not self._drain.has_begun)

    # Watching it

    def _send_heartbeats(self, now: float) -> Iterator[Action]:
        """Each also repeats the epoch, which matters only while it is changing."""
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
            step = self._engine.in_flight[0].number if self._engine.in_flight else None
            return self._watchdog.find_stuck_step(self.epoch, step, self.roster.members, now)
        if now < self._resume_at:
            return None
        return self._watchdog.find_late_rank(self.epoch, _AWAITED[self.state], self.roster.members, now)

    def _limit_requests(self, now: float) -> None:
        if self._drain.refuses_requests(now):
            self._engine.refusal = self._engine.refusal or "The server is stopping."
        if self.summary == "recovering" and now - self._down_since > (limit_s := self._config.recovery_timeout_s):
            for sequence in self._engine.sequences:
                if now - sequence.arrived_at > limit_s:
                    message = f"The shards did not recover within {limit_s:g} s of a fault: {self.last_fault}"
                    self._engine.fail(sequence, UnavailableError(message))

    def _is_drained(self, now: float) -> bool:
        return self._drain.has_begun and (not self.has_served or self._drain.is_over(bool(self._engine.sequences), now))

    # Ending it

    def _fence(self, fault: Fault | None, now: float) -> Iterator[Action]:
        if self.state == State.SERVING:
            self._down_since = now
            self._restarts.served(now - self._entered_at, self._engine.fruitful_steps)
        old, self.epoch = self.epoch, pb.Epoch(run_id=self.epoch.run_id, number=self.epoch.number + 1)
        self._abandoned = self._engine.fence()
        statuses = [member.beat.worker for member in self.roster.members]
        self.fallbacks.fence([status if status.epoch == old else pb.WorkerStatus() for status in statuses])
        repeated, timeout_s = self._restarts.failures > 0, self.limits.abort_timeout_s
        self._teardown = Teardown(self._config, self.roster, fault, old, self.epoch, repeated, timeout_s)
        self.last_fault = fault or self.last_fault
        self._enter(State.TEARING_DOWN, now)
        yield SetReady(False)
        yield Note("fence", "Ending the group", "info" if fault and self.has_served else "debug")
        yield from self._teardown.abort(now)

    def _will_recover(self, fault: Fault | None) -> bool:
        if not fault or self._drain.hurry or self._config.on_failure == "exit":
            return False
        return self.has_served or fault.cause not in LASTING or bool(self.fallbacks.suspect(fault))

    def _report(self, teardown: Teardown, now: float) -> Iterator[Action]:
        fault, self._teardown = teardown.fault, None
        blame = {"fault": {"cause": fault.cause, "rank": fault.rank, "detail": fault.detail}} if fault else {}
        yield Note("report", "The group is gone", "debug", blame)
        if not fault:
            if cut := len(self._engine.sequences):
                yield Note("cut", "Stopping before every request has finished", "warning", {"open_requests": cut})
            yield from self._exit(0, "The server stopped before this request finished.")
            return

        self.last_fault = fault
        will_recover, explained = self._will_recover(fault), bool(self.fallbacks.suspect(fault))
        yield from self.fallbacks.blame(fault)
        suspicious = fault.request_may_cause and will_recover and not explained
        guilty, suspected = self._engine.blame(self._abandoned, str(fault), now) if suspicious else (None, False)
        self._restarts.failed(suspected or explained, convicted=guilty is not None)
        outcome = "recovering" if will_recover else "exiting"
        if outcome == "recovering" and self._restarts.exhausted:
            outcome = f"exiting after {self._restarts.exhausted}"
        details = {
            "epoch": self.epoch.number - 1,
            "guilty_request": guilty and guilty.request.id,
            "shards": teardown.ranks,
            "steps_in_flight": describe_steps(self._abandoned, self._config.crash_report_prompts),
        }
        self._abandoned = []
        yield Report(fault, outcome, details)
        if outcome == "recovering":
            self._resume_at = now + self._restarts.backoff_s
            self._enter(State.GATHERING, now)
        else:
            yield from self._exit(
                EXIT_GROUP_LOST if self.has_served else EXIT_CANNOT_START, f"The shards failed: {fault}"
            )

    def _exit(self, code: int, reason: str) -> Iterator[Action]:
        self.state = State.STOPPED
        self._engine.refusal = reason
        for sequence in self._engine.sequences:
            self._engine.fail(sequence, UnavailableError(reason))
        yield Exit(code)
