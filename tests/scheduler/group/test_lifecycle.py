"""Policy that the random schedules do not pin, over the same simulated shards."""

import pytest

from phalanx.errors import OverloadedError, UnavailableError
from phalanx.scheduler.group import events
from phalanx.scheduler.group.faults import Cause
from tests.simulation.model import alone, make_request
from tests.simulation.world import World


def _recovering(**flags):
    """With a request open, and rank 1 cut off for 20 s."""
    world = World(network={"remote": True}, **flags).serve()
    call = world.submit(make_request("open", max_tokens=50))
    world.run_for(0.1).hosts[1].inject("cut", lasting_s=20)
    return world.run_until(lambda: world.reports), call


def test_requests_are_taken_during_the_drain_delay_and_finish_after_it():
    world = World(drain_delay_s=2).serve()
    world.signal()
    assert (world.ready, world.lifecycle.summary) == (False, "draining")
    taken = world.run_for(1.9).submit(make_request("taken", max_tokens=100))
    refused = world.run_for(0.4).submit(make_request("refused"))
    assert world.run_until().exit_code == 0
    assert taken.tokens == alone(taken.request)
    assert str(refused.end) == "The server is stopping."
    assert world.clock.now - taken.ended_at < 0.5


def test_the_drain_timeout_counts_from_the_end_of_the_delay():
    world = World(drain_delay_s=1, drain_timeout_s=2, recovery_timeout_s=0).serve()
    call = world.submit(make_request("long", max_tokens=4000))
    world.signal()
    assert (world.run_until().exit_code, world.reports) == (0, [])
    assert 3 <= world.times("fence")[0] - world.times("drain")[0] < 3.3
    assert str(call.end) == "The server stopped before this request finished."


def test_a_second_signal_waits_for_nothing():
    world = World(drain_delay_s=10).serve()
    world.hosts[0].inject("hang")
    call = world.submit(make_request("stuck"))
    world.run_for(0.1).signal()
    assert world.exit_code is None
    world.signal()
    assert world.exit_code == 0
    assert isinstance(call.end, UnavailableError)


def test_a_signal_during_the_first_start_skips_the_drain():
    world = World(drain_delay_s=10)
    world.hosts[0].load_parts = 1000
    world.run_for(1).signal()
    assert (world.run_for(0.1).exit_code, world.reports) == (0, [])


def test_a_drain_waits_for_a_recovery():
    world, call = _recovering()
    world.signal()
    assert (world.run_until().exit_code, call.tokens) == (0, alone(call.request))


def test_each_request_waits_the_recovery_timeout_and_no_longer():
    world, early = _recovering(recovery_timeout_s=10)
    assert world.lifecycle.summary == "recovering"
    late = world.run_for(9).submit(make_request("late"))
    world.run_until(lambda: late.end)
    assert "did not recover within 10 s of a fault: rank 1: no heartbeat" in str(early.end)
    assert 10 < early.ended_at - world.times("fence")[0] < 10.3
    assert late.tokens == alone(late.request)


def test_the_queue_is_bounded_during_a_recovery():
    world, _ = _recovering(max_queued_requests=1)
    assert world.submit(make_request("fits")).end is None
    assert isinstance(world.submit(make_request("refused")).end, OverloadedError)


def test_on_failure_exit_ends_open_requests_with_the_cause():
    world = World(on_failure="exit", recovery_timeout_s=0).serve()
    call = world.submit(make_request("open", max_tokens=50))
    world.run_for(0.1).hosts[1].inject("kill")
    assert world.run_until().exit_code == 3
    assert str(call.end) == "The shards failed: rank 1: its worker (pid 101) was killed by SIGKILL"


def test_faults_that_are_far_apart_never_spend_the_budget():
    world = World(max_restarts=1).serve()
    for _ in range(4):
        world.run_for(11).hosts[0].inject("kill")
    assert world.run_for(2).ready
    assert len(world.reports) == 4


def test_a_used_standby_is_replaced_and_used_again():
    world = World(standby=1).serve()
    for _ in range(2):
        world.run_for(11).hosts[world.lifecycle.roster.members[0].index].inject("kill")
    assert world.run_for(0.3).ready
    assert len(world.times("promote")) == 2


def test_a_standby_that_never_finishes_starting_is_replaced():
    world = World(standby=1, start_timeout_s=5)
    world.hosts[2].defects = {"start": "hang"}
    world.serve().run_for(1).hosts[2].defects = {}
    (standby,) = world.lifecycle.roster.standbys
    assert standby.state == "starting"
    world.run_for(8)
    assert (standby.state, standby.beat.worker_id, world.reports) == ("idle", 2, [])


def test_a_lost_standby_is_replaced():
    world = World(standby=1).serve()
    world.run_for(1).hosts[2].inject("freeze_worker")
    (standby,) = world.run_for(6).lifecycle.roster.standbys
    assert (standby.state, standby.beat.worker_id, world.reports) == ("idle", 2, [])


@pytest.mark.parametrize(
    ("kind", "cause", "tries"),
    [("exception", Cause.EXCEPTION, 1), ("device_error", Cause.DEVICE_ERROR, 1), ("kill", Cause.EXITED, 3)],
)
def test_a_first_start_is_tried_again_only_if_that_could_help(kind, cause, tries):
    world = World(max_restarts=2)
    world.hosts[1].defects = {"load": kind}
    assert world.run_until().exit_code == 1
    assert [(report.fault.cause, report.fault.rank) for report in world.reports] == [(cause, 1)] * tries


def test_flags_that_do_not_fit_the_shards_end_the_start():
    world = World(device="cuda").run_until()
    assert (world.exit_code, [report.fault.cause for report in world.reports]) == (1, [Cause.MISCONFIGURED])


def test_a_shard_that_refuses_ends_the_start():
    world = World().run_for(0.01)
    world.on_event(events.Lost(1, Cause.REFUSED, "another scheduler is using it"))
    assert world.run_until().exit_code == 1
    assert [str(report.fault) for report in world.reports] == ["rank 1: another scheduler is using it"]


def test_a_model_that_cannot_be_had_is_not_forgotten_in_a_teardown():
    world = World(model_after_s=1000).run_for(1)
    world.hosts[0].inject("kill")
    world.run_until(lambda: world.times("fence")).on_event(events.CannotStart("There is no such model."))
    assert world.run_for(1).exit_code == 1
    assert str(world.reports[-1].fault) == "There is no such model."


def _with_a_standby(max_blocks=0, instruction_sets=()):
    """Ranks 0 and 1 share a machine. Rank 1 is then killed, with a request open."""
    world = World(standby=1, max_model_len=1600, max_restarts=1)
    world.hosts[2].max_blocks = max_blocks or world.hosts[2].max_blocks
    if instruction_sets:
        world.hosts[2].machine.instruction_sets[:] = instruction_sets
    call = world.serve().run_for(1).submit(make_request("open", max_tokens=50))
    world.run_for(0.1).hosts[1].inject("kill")
    return world.run_until(lambda: call.end), call


def test_a_replacement_with_less_memory_shrinks_the_cache_if_the_longest_request_fits():
    world, call = _with_a_standby(max_blocks=100)
    assert (call.tokens, world.engine.batcher.pool.size, len(world.reports)) == (alone(call.request), 100, 1)


def test_a_replacement_with_too_little_memory_is_refused_by_name():
    world, _ = _with_a_standby(max_blocks=99)
    assert "host2:1 cannot be rank 1: its KV cache would hold 1,584 tokens" in str(world.reports[1].fault)


def test_a_standby_with_another_instruction_set_is_passed_over():
    world, call = _with_a_standby(instruction_sets=["portable"])
    assert (call.tokens, world.times("promote"), len(world.reports)) == (alone(call.request), [], 1)


def test_a_shard_that_comes_back_with_another_instruction_set_is_refused_by_name():
    world = World(max_restarts=1)
    world.serve().hosts[1].machine.instruction_sets[:] = ["portable"]
    world.hosts[1].inject("kill")
    assert world.run_until().exit_code == 3
    said = "host1:1 cannot be rank 1: it has the portable kernels, and the rank began with the avx2 kernels"
    assert said in str(world.reports[-1].fault)
