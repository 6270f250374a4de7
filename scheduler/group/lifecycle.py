"""The life of the group, as one state machine with no I/O and no clock of its own.

gathering -> loading -> joining -> serving
    ^            any of these -> tearing down -> stopped
    '--------------------------------'

A planned change goes through the same states, once the serving group has paused. A sleep puts the state
`sleeping` between a teardown and the next gathering.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import replace

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import most_sequences
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.availability import Availability
from phalanx.scheduler.group.device_limits import DeviceLimits, choose_limits
from phalanx.scheduler.group.events import Action, Event, Send, Work
from phalanx.scheduler.group.fallbacks import Fallbacks
from phalanx.scheduler.group.faults import CORRUPTING, LASTING, SYMPTOMS, Cause, Fault
from phalanx.scheduler.group.formation import Formation
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.members.resizer import Resizer
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import Missing, ShardView
from phalanx.scheduler.group.members.store_identity import store_identity
from phalanx.scheduler.group.placement import Placement
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS, Restarts
from phalanx.scheduler.group.silent.pace import Pace
from phalanx.scheduler.group.teardown import Teardown
from phalanx.scheduler.group.watchdog import Watchdog, find_partition
from phalanx.scheduler.group.weights.sleeper import ASLEEP, Sleeper, Wakefulness
from phalanx.scheduler.group.weights.updater import Updater
from phalanx.scheduler.model import Model

EXIT_CANNOT_START = 1
EXIT_GROUP_LOST = 3

_IN_A_PROBE = "the group was running only a harmless probe, so no request is to blame"
_STANDBY_DELAY_S = 1
"""Starting a worker takes seconds of CPU, which the streams that have just resumed need more."""


class State(enum.Enum):
    GATHERING = enum.auto()
    LOADING = enum.auto()
    JOINING = enum.auto()
    SERVING = enum.auto()
    TEARING_DOWN = enum.auto()
    SLEEPING = enum.auto()
    STOPPED = enum.auto()


_AWAITED = {State.GATHERING: pb.PHASE_IDLE, State.LOADING: pb.PHASE_LOADED, State.JOINING: pb.PHASE_READY}


class Lifecycle:
    def __init__(
        self, config: Config, run_id: str, addresses: Sequence[str], mirror_key: bytes = b"", held_key: bytes = b""
    ) -> None:
        self.state = State.GATHERING
        self.epoch = pb.Epoch(run_id=run_id, number=1)
        self.roster = Roster(config.recovery, addresses, config.device.tensor_parallel_size)
        self.model: Model | None = None
        self.fallbacks = Fallbacks()
        self.last_fault: Fault | None = None
        self.has_served = False
        self.canary_passed_at: float | None = None
        self.canaries_passed = 0
        self.holds_weights = config.recovery.hold_weights
        self.pace = Pace(config.recovery.check_interval_s)
        self._config = config.recovery
        self._cpu_limits = choose_limits(config)
        self._lineage = Lineage(mirror_key, config.recovery.kv_mirror_memory_bytes, config.device.groups_on_machine)
        self._formation = Formation(config, self.roster, self.fallbacks, self._lineage, held_key)
        self.choices = self._formation.choices
        self.resizer = Resizer(config.recovery, self.roster, self._formation, config.device.device != "cpu")
        self.weights = self._formation.weights
        self.updater = Updater(config.recovery, self.roster, self._formation)
        self.sleeper = Sleeper(config.recovery, self.roster)
        self._paused_at: float | None = None
        self._ran_no_request = self._was_probing = self._failed_early = False
        self._work = Work(0, None, 0)
        self._watchdog = Watchdog(config.recovery)
        self._availability = Availability(config.recovery)
        self._restarts = Restarts(config.recovery.max_restarts, config.recovery.check_interval_s)
        self._entered_at = 0.0
        self._working_since = self._worked_until = 0.0
        """The span of this epoch that shows the shards to be healthy. Probes and unfinished steps do not count."""
        self._heartbeats_sent_at = 0.0
        self._teardown: Teardown | None = None
        self._awaits_blame = self._is_replaced = False
        self._cannot_start: Fault | None = None
        self._silent_fault: Fault | None = None
        """What a canary has shown, until the fence that follows at once."""
        self._down_since = 0.0
        self._resume_at = 0.0

    @property
    def summary(self) -> str:
        """The state, as /status gives it."""
        if self.state == State.STOPPED or (self._teardown and not self._goes_on(self._teardown)):
            return "stopping"
        if self.state == State.SERVING:
            is_awake = self.sleeper.state == Wakefulness.AWAKE
            return "draining" if self._availability.is_draining else "serving" if is_awake else "sleeping"
        if self.sleeper.is_down or self.sleeper.is_waking:
            return "sleeping" if self.sleeper.is_down else "waking"
        if self._is_planned and not self.open_fault:
            return "changing"
        return "recovering" if self.has_served else "starting"

    @property
    def is_stopping(self) -> bool:
        return self._availability.is_draining or self.summary == "stopping"

    @property
    def _is_planned(self) -> bool:
        return self.resizer.is_planned or self.updater.is_reloading

    @property
    def placement(self) -> Placement | None:
        return self._formation.placement

    @property
    def limits(self) -> DeviceLimits:
        """The CPU's limits stand in until the device is known."""
        return self.placement.limits if self.placement else self._cpu_limits

    @property
    def max_seqs(self) -> int:
        """How many sequences can run at once in the group that joined last."""
        return most_sequences(self.limits.max_seqs, self._formation.cache.states)

    @property
    def open_fault(self) -> Fault | None:
        """The fault that the group is being torn down for. The teardown may still blame another rank."""
        return self._teardown.fault if self._teardown else None

    def missing(self, now: float) -> list[Missing]:
        config = self._config
        tries = max(config.max_restarts - self._restarts.failures, 0) + 1
        outlook = max(self._entered_at + tries * config.start_timeout_s - now, 0), "the scheduler gives up and exits"
        if not self._availability.has_timed_out:
            left_s = max(self._down_since + config.recovery_timeout_s - now, 0)
            outlook = min(outlook, (left_s, "open requests fail, and new ones are refused"))
        return self.resizer.missing(self.epoch, outlook, now)

    def on(self, event: Event, now: float, work: Work) -> list[Action]:
        if self.state == State.STOPPED:
            return []
        if work.is_probing or self.state != State.SERVING:
            self._working_since = now
        if work.oldest_step is None or work.oldest_step != self._work.oldest_step:
            self._worked_until = now
        if older := self.weights.older:
            self.weights.observe(older.id in work.weights_in_use, work.is_in_canary, self.state == State.SLEEPING, now)
        self._work, actions = work, self._settle(event, now)
        # Each note gets its epoch as it is made, because one event can start a new epoch.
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
                (shard := self.roster.find(event.shard)).hear(event, self._config, now)
                status = shard.beat.worker
                if status.HasField("failure"):
                    yield from self._hear_of_damage(shard, status.failure.kind)
                has_findings = status.failed_checks or status.passed_over or status.tuning_s
                if has_findings and status.epoch == self.epoch and shard in self.roster.members:
                    yield from self.fallbacks.hear(status, rank := self.roster.members.index(shard))
                    yield from self.choices.hear(status, rank)
            case events.Lost():
                (shard := self.roster.find(event.shard)).lost = event
                self._is_replaced |= event.is_replaced and shard in self.roster.members
            case events.AddShard(address):
                if not (added := self.roster.named(address)):
                    added = self.roster.add(address)
                    yield notes.Added(address=address)
                added.is_drained, added.retry_at, added.trouble = False, 0, ""
                self.roster.holds.clear(added)
                self._formation.canaries.pardon(added.beat.worker.machine.gpus)
                if added not in self.roster.members:
                    yield from self.roster.start([added], self.epoch, now)
            case events.DrainShard(address):
                if drained := self.roster.named(address):
                    drained.is_drained, drained.trouble = True, "it was drained"
            case events.CannotStart(detail):
                self._cannot_start = Fault(Cause.MISCONFIGURED, None, detail)
            case events.Stop():
                yield from self._availability.on_stop_signal(self._work.open_requests, now)
            case events.Blamed(guilty_id, is_search):
                self._restarts.failed(is_search, convicted=guilty_id is not None)
                yield from self._report(guilty_id, True, now)
            case events.CanaryRan():
                yield from self._judge_canary(event, now)
            case events.UpdateWeights(model):
                self.updater.begin(model, now)
            case events.FallAsleep():
                self.sleeper.begin(event, now)
                yield from self._availability.refuse(ASLEEP)
                if event.mode == "abort":
                    yield events.FailRequests("The server was put to sleep before this request finished.")
            case events.WakeUp():
                self.sleeper.wake(now)
                self._down_since = now
                yield from self._gather(now, now)

    def _advance(self, now: float) -> Iterator[Action]:
        if self.state == State.STOPPED or self._awaits_blame:
            return
        yield from self._send_heartbeats(now)
        yield from self.roster.check_idle(self.roster.standbys, self.epoch, now)
        yield from self.resizer.retire()
        if self._teardown:
            yield from self._teardown.advance(now, self._availability.hurry)
        cause = self.last_fault or "a shard was told to stop"
        yield from self._availability.advance(self.summary, now - self._down_since, cause, now)
        if self.summary == "recovering" and self._availability.has_timed_out:
            yield from self.updater.give_up_waiting()
        if self._teardown:
            if self._teardown.done:
                yield from self._judge(self._teardown, now)
        elif self.state == State.SLEEPING and not self._is_replaced:
            yield from self._sleep(now)
        elif self.state in (State.LOADING, State.JOINING) and (dropped := self._formation.drop_head(self.epoch)):
            yield dropped
            yield from self._fence(None, now, is_change=True)
        elif fault := self._find_fault(now):
            yield from self._fail(fault, now)
        elif self._is_drained(now):
            yield from self._fence(None, now)
        else:
            try:
                yield from self._form(now)
            except ConfigError as error:
                yield from self._fail(Fault(Cause.MISCONFIGURED, None, str(error)), now)

    def _enter(self, state: State, now: float) -> None:
        self.state, self._entered_at = state, now

    # Forming a group

    def _form(self, now: float) -> Iterator[Action]:
        formation = self._formation

        def all_in(phase: pb.Phase) -> bool:
            return all(member.is_in(phase, self.epoch) for member in self.roster.members)

        is_waking = self.sleeper.is_waking
        if self.state != State.SERVING and self._is_sleepy and not self.resizer.is_planned:
            self.sleeper.fall(now)
            yield from self._fence(None, now, is_change=True)
        elif self.state == State.GATHERING and now >= self._resume_at:
            yield from self.resizer.gather(self.epoch, now)
            if self.model and self.resizer.may_load and all_in(pb.PHASE_IDLE):
                yield from formation.load(self.model, self.epoch, is_waking)
                self._enter(State.LOADING, now)
            else:
                # A planned change needs no new worker, and starting one would only slow the change.
                wanted = self.roster.members if self.resizer.is_planned else self.roster.shards
                yield from self.roster.start(wanted, self.epoch, now)
        elif self.state == State.LOADING and self.model and all_in(pb.PHASE_LOADED) and formation.is_loaded:
            if formation.must_reload:
                yield from formation.load(self.model, self.epoch, is_waking)
            else:
                yield from formation.join(self.model, self.epoch)
                self._enter(State.JOINING, now)
        elif self.state == State.JOINING and self.model and self.placement and all_in(pb.PHASE_READY):
            yield from self._serve(self.model, self.placement, now)
        elif self.state == State.SERVING and self.model:
            if self.model.image_settings:
                yield from self.roster.warm_standbys(self.model.model_type, self.epoch)
            if now - self._entered_at > _STANDBY_DELAY_S and not self._availability.is_draining:
                yield from self.roster.start(self.roster.standbys, self.epoch, now)
            newest = self.weights.loaded[0]
            yield from self.updater.advance(self.model, self.epoch, False, now)
            if self.weights.loaded[0] is not newest:
                # The first canary of a set is the record that later ones are compared with.
                self.pace.hurry(now)
            if self.pace.take_canary(now):
                yield events.RunCanary()
            yield from self._change(self.model, now)
        elif not self.has_served and any(member.beat.stopping for member in self.roster.members):
            yield from self.resizer.refuse_leavers("the group was still starting")

    def _change(self, model: Model, now: float) -> Iterator[Action]:
        if self._paused_at is None:
            if not (must_end := self._is_sleepy or self.weights.must_reload):
                yield from self.resizer.prepare(model, self.epoch, not self._availability.is_draining, now)
            if must_end or self.resizer.is_prepared:
                self._paused_at = now
                yield events.Pause()
        elif self._work.has_paused or now - self._paused_at > self._config.step_timeout_s:
            if self.resizer.is_prepared:
                self.resizer.commit(now)
            elif self._is_sleepy:
                self.sleeper.fall(now)
            else:
                self.updater.is_reloading = True
            yield from self._fence(None, now, is_change=True)

    @property
    def _is_sleepy(self) -> bool:
        return self.sleeper.is_due(self._work.open_requests) and not self._availability.is_draining

    def _sleep(self, now: float) -> Iterator[Action]:
        assert self.model
        # Paused requests cannot finish, so a stop does not wait for them.
        if self._availability.has_drained(0, now):
            yield from self._fence(None, now)
        else:
            yield from self.sleeper.advance(self.epoch, now)
            yield from self.updater.advance(self.model, self.epoch, True, now)

    def _serve(self, model: Model, placement: Placement, now: float) -> Iterator[Action]:
        self._enter(State.SERVING, now)
        (blocks, states), lacks_graphs = self._formation.cache, self.roster.members[0].beat.worker.lacks_graphs
        was_planned, size, after_s = self._is_planned, len(self.roster.members), round(now - self._down_since, 2)
        self._lineage.serve()
        self.choices.settle(self.roster.members)
        self.resizer.served()
        mirror, limits = self._lineage.plan, placement.limits
        identity = store_identity(self.roster.members) if self._config.kv_store else b""
        yield from self.updater.served()
        yield events.OpenEpoch(
            self.epoch, blocks, limits, lacks_graphs, model.rope_switch, mirror, size, states, identity
        )
        self.pace.open(self.roster.members, self._formation.hardware, now)
        # Here and not at the next event, so that no step of the epoch can come before its first canary.
        if self.pace.take_canary(now):
            yield events.RunCanary()
        yield from self._availability.serve()
        if has_woken := self.sleeper.is_waking:
            yield from self._availability.refuse("")
            yield from self.sleeper.woken(now)
        elif was_planned:
            yield notes.Changed(after_s=after_s, shards=size, of=len(self.roster.seats))
        elif self.has_served:
            yield notes.Recovered(after_s=after_s, open_requests=self._work.open_requests)
        else:
            self.has_served = True
            note = notes.Serving(
                device=placement.device,
                dtype=placement.dtype,
                after_s=round(now, 2),
                kv_blocks=placement.num_blocks,
                kv_mirror_blocks=min(mirror.pages, blocks),
            )
            if states:
                note = notes.ServingHybrid(
                    **note.details,
                    states=states,
                    kv_mirror_states=mirror.state_pages,
                    max_running_requests=self.max_seqs,
                )
            yield note
        yield self._availability.set_ready(self.summary == "serving")
        if has_woken:
            yield events.Answer("")

    # Watching a group

    def _send_heartbeats(self, now: float) -> Iterator[Action]:
        """Heartbeats carry the epoch, so they are frequent while the group changes and rare while it serves."""
        config = self._config
        interval_s = config.scheduler_timeout_s / 15 if self.state == State.SERVING else config.tick_s
        if now - self._heartbeats_sent_at >= interval_s:
            self._heartbeats_sent_at = now
            yield from (Send(s.index, pb.ControlRequest(epoch=self.epoch)) for s in self.roster.shards if s.connected)

    def _judge_canary(self, canary: events.CanaryRan, now: float) -> Iterator[Action]:
        members = self.roster.members
        self._silent_fault = fault = self._formation.canaries.judge(canary.digests, members, now, canary.weights)
        if fault:
            self._lineage.drop(f"rank {fault.rank} computed wrongly")
            yield events.Recall()
            for rank, member in enumerate(members):
                if rank in (fault.rank, *fault.other_ranks):
                    self._formation.distrust_weights(member)
        else:
            if any(canary.digests):
                self.canary_passed_at, self.canaries_passed = now, self.canaries_passed + 1
            yield from self.pace.on_canary(canary.times_s, now)

    def _hear_of_damage(self, shard: ShardView, kind: pb.Failure.Kind) -> Iterator[Action]:
        """Damage has its consequences even if another fault is blamed for the end of the group."""
        if kind == pb.Failure.KIND_DAMAGED_WEIGHTS:
            self._formation.distrust_weights(shard)
            self._formation.canaries.doubt(shard.slice.rank, shard.slice.size)
        what = {pb.Failure.KIND_DAMAGED_WEIGHTS: "weights were", pb.Failure.KIND_DAMAGED_CACHE: "cache was"}.get(kind)
        if what and shard in self.roster.members:
            self._lineage.drop(f"rank {self.roster.members.index(shard)}'s {what} damaged")
            yield events.Recall()

    def _find_fault(self, now: float) -> Fault | None:
        if known := self._cannot_start or self._silent_fault:
            return known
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

    def _is_drained(self, now: float) -> bool:
        if not self.has_served:
            return self._availability.is_draining
        return self._availability.has_drained(self._work.open_requests, now)

    # Ending a group

    def _fail(self, fault: Fault, now: float) -> Iterator[Action]:
        """If the weights do not fit after a resize, an update or a sleep, that is undone, and is not a fault."""
        resizer, weights = self.resizer, self.weights
        is_forming = self.state in (State.LOADING, State.JOINING)
        if fault.cause != Cause.MISCONFIGURED or self._cannot_start:
            yield from self._fence(fault, now)
            return
        if is_forming and not resizer.is_planned and weights.load_less():
            yield notes.Misfit(message=f"The group cannot load every set of weights that requests use: {fault}")
        elif resizer.is_planned or resizer.is_too_small(fault):
            yield from resizer.give_up(fault, now)
        elif is_forming and weights.is_on_trial and weights.current in weights.loaded:
            yield from self.updater.refuse(ConfigError(str(fault)))
        elif self.sleeper.is_waking:
            self.sleeper.fall(now, fault)
        else:
            yield from self._fence(fault, now)
            return
        yield from self._fence(None, now, is_change=True)

    def _fence(self, fault: Fault | None, now: float, is_change: bool = False) -> Iterator[Action]:
        work, self._paused_at, self._silent_fault = self._work, None, None
        self._was_probing = work.is_probing
        self._ran_no_request = self.state in (State.LOADING, State.JOINING) or work.is_probing or work.is_in_canary
        was_working = work.oldest_step is not None and not work.is_in_canary
        self._failed_early = was_working and work.fruitful_steps < PROVEN_AFTER_STEPS
        if self.state == State.SERVING:
            self._down_since = now
            self._restarts.served(self._worked_until - self._working_since, self._work.fruitful_steps)
        old, self.epoch = self.epoch, pb.Epoch(run_id=self.epoch.run_id, number=self.epoch.number + 1)
        yield events.Fence()
        statuses = [member.beat.worker for member in self.roster.members]
        self.fallbacks.fence([status if status.epoch == old else pb.WorkerStatus() for status in statuses])
        self.choices.fence(statuses, old)
        repeated, timeout_s = self._restarts.failures > 0, self.limits.abort_timeout_s
        self._teardown = Teardown(self._config, self.roster, fault, old, self.epoch, repeated, timeout_s, is_change)
        self.last_fault = fault or self.last_fault
        self._enter(State.TEARING_DOWN, now)
        if not (is_change and self._is_planned):
            yield self._availability.set_ready(False)
        yield notes.Fenced(level="info" if fault and self.has_served else "debug")
        yield from self._teardown.abort(now)

    def _goes_on(self, teardown: Teardown) -> bool:
        if self._is_replaced:
            return False
        if not (fault := teardown.fault):
            return teardown.is_change and not self._availability.hurry
        # A candidate is optional, so its failure ends no first start.
        is_passed_over = not self.has_served and self.choices.suspect(fault)
        if self._availability.hurry or (self._config.on_failure == "exit" and not is_passed_over):
            return False
        is_explained = self._blames_kernel(fault) or self._blames_gpu(fault)
        return self.has_served or fault.cause not in LASTING or bool(is_explained)

    def _blames_kernel(self, fault: Fault) -> bool:
        return bool(self.fallbacks.suspect(fault) or self.choices.suspect(fault))

    def _blames_gpu(self, fault: Fault) -> bool:
        return self._ran_no_request and not self._blames_kernel(fault) and self.resizer.blames_gpu(fault)

    def _judge(self, teardown: Teardown, now: float) -> Iterator[Action]:
        """After a teardown, decides what to blame: a kernel that was being checked, a GPU, or a request."""
        fault, will_recover = teardown.fault, self._goes_on(teardown)
        yield notes.Gone(fault=fault)
        if not fault and will_recover:
            self._teardown = None
            yield from self._gather(now, now)
            return
        if not fault:
            if self._work.open_requests:
                yield notes.CutShort(open_requests=self._work.open_requests)
            yield from self._exit(0, "The server stopped before this request finished.")
            return
        self.last_fault = fault
        # An update and a wake each limit their own tries.
        is_explained = self._blames_kernel(fault) or self.updater.is_suspect(fault) or self.sleeper.is_waking
        yield from self.updater.on_fault(fault)
        self.sleeper.on_fault(fault, now)
        if fault.rank is not None and self._blames_gpu(fault):
            self.resizer.bar_gpu(fault.rank, now)
        if self.resizer.is_planned:
            yield from self.resizer.undo(str(fault), now)
        yield from self.fallbacks.blame(fault)
        yield from self.choices.blame(fault)
        if self._failed_early and fault.request_may_cause:
            self._lineage.distrust()
        if fault.cause in CORRUPTING:
            self._restarts.corrupted(fault, now)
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
        if self._was_probing and fault.request_may_cause:
            fault = self.last_fault = replace(fault, detail=f"{fault.detail} ({_IN_A_PROBE})")
        details = {"epoch": self.epoch.number - 1, "guilty_request": guilty_id, "shards": self._teardown.ranks}
        self._teardown, self._awaits_blame = None, False
        if will_recover and not self._restarts.exhausted:
            yield events.Report(fault, "recovering", details)
            yield from self._gather(now + self._restarts.backoff_s, now)
        else:
            yield events.Report(
                fault, f"exiting after {self._restarts.exhausted}" if will_recover else "exiting", details
            )
            code = EXIT_GROUP_LOST if self.has_served else EXIT_CANNOT_START
            yield from self._exit(code, f"The shards failed: {fault}")

    def _gather(self, resume_at: float, now: float) -> Iterator[Action]:
        self._resume_at = resume_at
        self._enter(State.SLEEPING if self.sleeper.is_down else State.GATHERING, now)
        yield from self.resizer.reseat(self.epoch, now)
        if self.sleeper.is_down:
            self.weights.loaded, self.updater.is_reloading = [], False
            self._formation.restore_head()
            yield from self._availability.refuse(ASLEEP)

    def _exit(self, code: int, reason: str) -> Iterator[Action]:
        self.state, self._teardown = State.STOPPED, None
        yield events.Refuse(reason)
        yield events.FailRequests(reason)
        yield events.Exit(code)
