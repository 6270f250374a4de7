"""What must hold of every schedule once it has ended. World checks the rest as it goes."""

import re

from phalanx.errors import QuarantinedError, UnavailableError
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.group import events
from phalanx.scheduler.group.faults import Cause
from phalanx.scheduler.group.lifecycle import EXIT_CANNOT_START, EXIT_GROUP_LOST
from phalanx.scheduler.group.notes import Note, Resumed
from tests.simulation.model import alone, entries_of, tokens_of

_TEARDOWN = ("fence", "abort", "collect", "kill", "report")
_CAUSES = {
    "kill": Cause.EXITED,
    "kill_service": Cause.DISCONNECTED,
    "freeze_worker": Cause.FROZEN,
    "freeze_shard": Cause.UNREACHABLE,
    "cut": Cause.UNREACHABLE,
    "partition": Cause.PARTITIONED,
    "exception": Cause.EXCEPTION,
    "device_error": Cause.DEVICE_ERROR,
}


def check(schedule):
    world = schedule.world
    _check_streams(world)
    changes = schedule.plot in ("planned", "resize")
    _check_teardowns(world, changes)
    _check_readiness(world, changes)
    _check_exit(schedule)
    assert not (world.engine.batcher.states and world.engine.batcher.states.used), "a state has leaked"
    if schedule.plot == "calm" and world.config.recovery.drain_timeout_s > 1:
        assert all(getattr(action, "level", "") != "warning" for _, action in world.log), "a calm run warned"
    if schedule.plot == "planned":
        assert not world.reports, "a planned change was a fault"
        assert all(note.level in ("debug", "info") for note in world.noted(Note)), "a planned change warned"
        assert not any(note.recomputed_tokens for note in world.noted(Resumed)), "something was computed twice"
    if schedule.plot == "mirror" and world.engine.batcher.state_mirror:
        _check_cached_states(world)
    if schedule.plot == "single":
        _check_blame(world)
    if schedule.plot == "poison":
        assert len(world.reports) <= 6 * len(world.cluster.poisons), "a guilty request cost too many teardowns"
    if schedule.plot in ("calm", "single", "kills"):
        assert not world.probe_steps, "the shards were probed for no good reason"
    if schedule.plot == "defect":
        _check_backoff(world)


def _check_streams(world):
    for call in world.calls:
        assert call.end, "a request never ended"
        expected = alone(call.request)
        whole = call.end in ("stop", "length")
        assert call.tokens == (expected if whole else expected[: len(call.tokens)]), "a stream has wrong tokens"
        guilty = call.request.seed in world.cluster.poisons
        assert isinstance(call.end, QuarantinedError) <= guilty, "an innocent request was quarantined"
        assert isinstance(call.end, QuarantinedError) >= guilty, "a guilty request was not quarantined"
    named = [report.details["guilty_request"] for report in world.reports]
    convicted = [call.request.id for call in world.calls if isinstance(call.end, QuarantinedError)]
    assert sorted(filter(None, named)) == sorted(convicted), "the reports do not name the guilty requests"


def _check_cached_states(world):
    """No request may happen to hit a bad state, so the mirror's copies are compared with their keys."""
    for sequence in filter(None, (call.sequence for call in world.calls)):
        entries = entries_of(tokens_of(sequence))
        for index in range(sequence.length // BLOCK_SIZE):
            saved = world.engine.batcher.states.find(sequence.prefix_keys.key(index))
            if saved and saved.page is not None:
                position, held = (index + 1) * BLOCK_SIZE, world.members[0].memory.states.get((0, saved.page))
                assert held and held[:2] == (position, entries[position]), "a cached state is stale or garbage"


def _check_teardowns(world, changes):
    names = [getattr(action, "event", type(action).__name__) for _, action in world.log]
    steps = " ".join(name for name in names if name in (*_TEARDOWN, "Report", "load", "join", "serve", "Exit"))
    forming, teardown = "((load )+(join (serve )?)?)?", " ".join(_TEARDOWN)
    pattern = f"({forming}{teardown} (Report ){'?' * changes})*({forming}{teardown} )?Exit"
    assert re.fullmatch(pattern, steps), f"the teardown is out of order: {steps}"
    injuries = world.cluster.injuries
    # A fault may come to light while a planned change takes the old group down.
    reported = [time for time, action in world.log if isinstance(action, events.Report)]
    for count, found_at in enumerate(reported if changes else world.times("fence")[: len(reported)]):
        assert sum(injury.time <= found_at for injury in injuries) > count, "a teardown had no fault"


def _check_readiness(world, changes):
    ready = serving = stopping = False
    for _, action in world.log:
        if isinstance(action, events.SetReady):
            ready = action.ready
        elif isinstance(action, Note):
            serving = action.event == "serve" or (serving and (changes or action.event != "fence"))
            stopping |= action.event == "drain"
        assert not ready or (serving and not stopping), "the server was ready without a group, or while stopping"


def _check_exit(schedule):
    world = schedule.world
    if world.exit_code == 0:
        assert world.times("drain"), "the server stopped unasked"
    else:
        assert world.exit_code == (EXIT_GROUP_LOST if world.times("serve") else EXIT_CANNOT_START)
        assert world.reports[-1].outcome.startswith("exiting")
        may_give_up = world.config.recovery.on_failure == "exit" or schedule.plot == "defect" or schedule.signals > 1
        assert may_give_up or not world.times("serve"), "the server gave up"
    if world.config.recovery.on_failure == "exit":
        assert len(world.reports) == bool(world.exit_code), "a fault did not end the server"
    if world.exit_code == 0 and not schedule.signals:
        assert not any(isinstance(call.end, UnavailableError) and call.sequence for call in world.calls), (
            "a request was lost"
        )


def _check_blame(world):
    config, injuries = world.config, world.cluster.injuries
    if not injuries or injuries[0].rank is None:
        assert not world.reports, "a standby's fault cost the group"
        return
    (injury,) = injuries
    if injury.kind == "partition" and not world.reports:
        assert config.device.tensor_parallel_size == 1 or injury.state in ("GATHERING", "LOADING"), (
            "a partition went unnoticed"
        )
        return
    assert len(world.reports) == 1, f"one fault had {len(world.reports)} reports"
    fault = world.reports[0].fault
    hang = (
        (Cause.STUCK, config.recovery.step_timeout_s)
        if injury.job == "step"
        else (Cause.TIMED_OUT, config.recovery.start_timeout_s)
    )
    cause = _CAUSES.get(injury.kind, hang[0])
    assert (fault.cause, fault.rank) == (cause, None if injury.kind == "partition" else injury.rank), (
        f"{injury} was blamed on {fault}"
    )
    if not world.cluster.aborts_wait:
        replaced = {shard["rank"] for shard in world.reports[0].details["shards"] if shard["replaced"]}
        assert replaced <= {injury.rank}, "a survivor lost its weights"
    # A lost heartbeat costs an interval.
    slack_s = world.cluster.lateness_s + config.recovery.heartbeat_interval_s
    bound_s = {
        Cause.EXITED: world.cluster.reap_s,
        Cause.FROZEN: config.recovery.heartbeat_timeout_s,
        Cause.UNREACHABLE: config.recovery.silence_limit_s,
        Cause.PARTITIONED: config.recovery.heartbeat_timeout_s,
        hang[0]: hang[1] + 2 * config.recovery.heartbeat_interval_s,
    }.get(cause, 0)
    assert world.times("fence")[0] - injury.time <= bound_s + slack_s, f"{injury} was noticed late"


def _check_backoff(world):
    assert world.exit_code == EXIT_GROUP_LOST
    assert len(world.reports) == world.config.recovery.max_restarts + 1, "the restart budget was not kept"
    loads = world.times("load")
    for reported_at, least_s in zip(world.times("report")[:-1], (0, 0.25, 0.5, 1, 2), strict=False):
        assert not any(reported_at <= time < reported_at + least_s for time in loads), "a restart did not back off"
