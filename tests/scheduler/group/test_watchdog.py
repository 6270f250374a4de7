"""Deadlines on steps and on forming a group, over simulated shards."""

import pytest

from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.faults import Cause
from tests.simulation.model import make_request
from tests.simulation.world import World


def _run_request(world, step_s=0.02, max_tokens=1):
    world.cluster.step_s = step_s
    call = world.submit(make_request("a", max_tokens=max_tokens))
    world.run_until(lambda: call.end)


def _time_to_notice_a_hang(world):
    began_at = world.clock.now
    world.hosts[0].inject("hang")
    _run_request(world)
    assert [(report.fault.cause, report.fault.rank) for report in world.reports] == [(Cause.STUCK, 0)]
    return world.times("fence")[0] - began_at


@pytest.mark.parametrize("deadline", ["step_timeout_s", "join_timeout_s", "start_timeout_s"])
def test_progress_is_heard_often_enough_however_patient_the_heartbeat_timeout(deadline):
    assert RecoveryConfig(heartbeat_timeout_s=200, **{deadline: 5}).heartbeat_interval_s == 1


def test_idle_time_neither_ends_the_group_nor_stretches_the_bound():
    world = World().serve()
    _run_request(world)
    _run_request(world.run_for(30))
    assert 10 < _time_to_notice_a_hang(world) < 11


def test_the_bound_follows_the_slowest_step_through_many_quick_ones():
    world = World().serve()
    _run_request(world, step_s=6)
    _run_request(world, max_tokens=1000)
    _run_request(world, step_s=12)
    assert 55 < _time_to_notice_a_hang(world) < 62


def test_a_kernel_may_compile_in_the_middle_of_a_step_without_stretching_the_bound():
    world = World().serve()
    world.hosts[1].compile_s = 40
    _run_request(world)
    assert 10 < _time_to_notice_a_hang(world) < 11


def test_compiling_has_a_deadline_too():
    world = World(start_timeout_s=20, on_failure="exit").serve()
    world.hosts[1].compile_s = 1000
    _run_request(world)
    assert (world.reports[0].fault.cause, world.reports[0].fault.rank) == (Cause.STUCK, 1)
    assert 20 < world.times("fence")[0] < 22


def test_a_rank_that_dies_in_its_abort_is_not_blamed_for_a_stall():
    world = World().serve()
    world.hosts[1].traps = {"leave": "device_error"}
    _time_to_notice_a_hang(world)
    assert world.reports[0].details["shards"][1]["replaced"]


def test_a_freeze_that_first_looks_like_a_stall_is_reported_as_a_freeze():
    world = World(step_timeout_s=1).serve()
    world.hosts[1].inject("freeze_worker")
    _run_request(world)
    assert [(report.fault.cause, report.fault.rank) for report in world.reports] == [(Cause.FROZEN, 1)]


def test_a_slow_load_is_no_failure_while_it_moves():
    world = World(start_timeout_s=1)
    world.hosts[1].load_parts = 100
    assert world.serve().ready
    assert world.clock.now > 10


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("start", "rank 1: no progress for 5 s (--start-timeout) while starting (host1:1)"),
        ("load", "rank 1: no progress for 5 s (--start-timeout) while loading (host1:1)"),
        ("join", "rank 1: no progress for 3 s (--join-timeout) while joining"),
    ],
)
def test_a_start_that_hangs_names_the_rank_and_phase(job, message):
    world = World(start_timeout_s=5, join_timeout_s=3)
    world.hosts[1].traps = {job: "hang"}
    assert world.run_until().exit_code == 1
    assert [str(report.fault) for report in world.reports] == [message]


def test_a_shard_that_never_answers_is_named():
    world = World(network={"remote": True}, start_timeout_s=5)
    world.hosts[1].cut = True
    assert str(world.run_until().reports[0].fault).startswith("rank 1: no progress for 5 s")
    assert "connecting (host1:1)" in world.reports[0].fault.detail


def test_no_rank_is_blamed_for_a_tokenizer_that_never_comes():
    world = World(model_after_s=1000, tensor_parallel_size=1, start_timeout_s=5).run_until()
    assert str(world.reports[0].fault) == "no progress for 5 s (--start-timeout) while fetching the model's tokenizer"
