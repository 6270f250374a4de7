"""When a group shrinks, grows and lets a shard go. These run in the simulation."""

import itertools
from dataclasses import replace

import pytest

from phalanx.errors import ConfigError, UnavailableError
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.faults import Cause
from tests.simulation.model import alone, make_request
from tests.simulation.world import World

MACHINE = {"remote": True, "one_machine": True}


def _world(network=MACHINE, blocks=None, **flags):
    world = World(network=network, **{"tensor_parallel_size": 3, "min_shards": 1, "max_model_len": 1024} | flags)
    for host in world.hosts:
        host.blocks_by_size = blocks or {}
    return world


def _streaming(world):
    call = world.serve().run_for(1.5).submit(make_request("open", [5] * 40, max_tokens=300))
    world.run_until(lambda: call.tokens)
    return call


def _until_size(world, size, limit_s=120):
    world.run_until(lambda: len(world.members) == size and world.lifecycle.summary == "serving", limit_s)
    assert world.exit_code is None
    return world.clock.now


def _finish(world, *calls):
    world.run_until(lambda: all(call.end for call in calls))
    assert [call.tokens for call in calls] == [alone(call.request) for call in calls]


def _missing(world):
    return world.lifecycle.missing(world.clock.now)


def _complaints(world):
    return [note.message for note in world.noted(notes.Note) if note.level not in ("debug", "info")]


def test_min_shards_cannot_exceed_the_group():
    with pytest.raises(ConfigError, match="--min-shards is 3, and the group has 2"):
        Config.of("model", tensor_parallel_size=2, min_shards=3)


def test_it_shrinks_after_the_wait_and_grows_back_once_the_shard_has_stayed():
    call = _streaming(world := _world())
    world.hosts[1].inject("lose_node", lasting_s=3)
    (waiting,) = _missing(world.run_for(0.5))
    assert (waiting.rank, waiting.address, waiting.then) == (1, "host1:1", "the group goes on without it")
    assert waiting.left_s == pytest.approx(0.5, abs=0.15)
    assert 1 < _until_size(world, 2) - world.times("fence")[0] < 1.4
    assert world.ready
    assert str(*_missing(world)) == (
        "Rank 1 (host1:1) is missing: the connection broke. The group goes on with 2 of 3 shards. "
        "Start the shard at host1:1 again, or attach another shard with `phalanx shards add ADDRESS`."
    )
    (back,) = _missing(world.run_for(3))
    assert (back.then, back.advice) == ("the group grows back", "Wait: it is back.")
    assert 8 < _until_size(world, 3) - world.times("fence")[0] < 9.2
    assert (world.members, _missing(world), len(world.reports)) == (world.hosts, [], 1)
    _finish(world, call)
    assert [(note.planned, note.recomputed_tokens) for note in world.noted(notes.Resumed)] == [(False, 0), (True, 0)]


def test_a_worker_that_is_back_in_time_or_a_standby_keeps_the_size():
    for standby, kind in (0, "kill"), (1, "lose_node"):
        call = _streaming(world := _world(standby=standby))
        world.hosts[0].inject(kind)
        _finish(world, call)
        assert (len(world.members), world.times("shrink")) == (3, [])


def test_it_never_goes_below_the_minimum():
    call = _streaming(world := _world(min_shards=2))
    world.hosts[0].inject("lose_node", lasting_s=1000)
    world.hosts[1].inject("lose_node", lasting_s=20)
    assert not world.run_for(15).ready
    assert [(each.rank, each.then) for each in _missing(world)] == [
        (rank, "open requests fail, and new ones are refused") for rank in (0, 1)
    ]
    assert _missing(world)[0].left_s == pytest.approx(285, abs=0.2)
    _until_size(world, 2)
    _finish(world, call)


def test_a_shard_that_flaps_is_held_out_for_longer_each_time():
    world, held_s = _world().serve(), []
    for _ in range(4):
        world.run_for(11).hosts[2].inject("lose_node", lasting_s=2)
        shrunk_at = _until_size(world, 2)
        held_s.append(_until_size(world, 3) - shrunk_at)
    assert [round(later - earlier) for earlier, later in itertools.pairwise(held_s)] == [5, 10, 20]
    world.run_for(11).hosts[2].inject("lose_node", lasting_s=2)
    _until_size(world, 2)
    world.run_for(3).on_event(events.AddShard("host2:1"))
    _until_size(world, 3, limit_s=1)


def test_a_model_that_does_not_fit_waits_as_it_would_with_no_min_shards():
    call = _streaming(world := _world(blocks={2: 0}))
    world.hosts[1].inject("lose_node", lasting_s=30)
    assert not world.run_for(25).ready
    assert _complaints(world)[1].startswith("The model does not fit a group of 2, so it needs more shards: rank")
    assert (len(world.reports), len(world.times("shrink")), [each.rank for each in _missing(world)]) == (1, 1, [1])
    _finish(world, call)
    assert world.noted(notes.Resumed)[-1].recomputed_tokens == 0


def test_a_request_that_no_longer_fits_waits_for_growth_and_blocks_nobody():
    world = _world(blocks={2: 8}, recovery_timeout_s=60).serve()
    long = world.submit(make_request("long", [5] * 10 * BLOCK_SIZE, max_tokens=200))
    growing = world.submit(make_request("growing", [6] * 7 * BLOCK_SIZE, max_tokens=200))
    world.run_until(lambda: growing.tokens).hosts[1].inject("lose_node", lasting_s=30)
    _until_size(world, 2)
    _finish(world, world.submit(make_request("short", max_tokens=100)))
    assert (long.end, growing.end, world.engine.queued, len(growing.tokens)) == (None, None, 2, BLOCK_SIZE + 1)
    _finish(world, long, growing)

    world.hosts[1].inject("lose_node")
    _until_size(world, 2)
    late = world.submit(make_request("late", [5] * 10 * BLOCK_SIZE))
    assert world.run_for(59).run_until(lambda: late.end, limit_s=2).ready
    assert "its KV cache holds only 128 tokens; this request needs more, and has waited 60 s" in str(late.end)


def test_once_the_recovery_timeout_has_passed_new_requests_are_refused_at_once():
    world = _world(min_shards=3, recovery_timeout_s=10).serve()
    world.hosts[1].inject("lose_node", lasting_s=20)
    refused = world.run_for(10.5).submit(make_request("refused"))
    assert isinstance(refused.end, UnavailableError)
    assert "did not recover within 10 s of a fault: rank 1" in str(refused.end)
    assert _missing(world)[0].then == "the scheduler gives up and exits"
    _finish(world, world.serve().submit(make_request("served")))


@pytest.mark.parametrize(("standby", "min_shards", "size"), [(1, 3, 3), (0, 2, 2), (1, 2, 3)])
def test_sigterm_to_a_shard_is_a_planned_change(standby, min_shards, size):
    call = _streaming(world := _world({**MACHINE, "lag": 3}, standby=standby, min_shards=min_shards))
    world.hosts[0].terminate()
    _finish(world, call)
    assert (len(world.members), world.hosts[0].service.alive) == (size, False)
    assert (world.reports, _complaints(world), world.cluster.seen["loads ahead"]) == ([], [], standby)
    assert [action.ready for _, action in world.log if isinstance(action, events.SetReady)] == [True, True]
    assert [(note.planned, note.recomputed_tokens) for note in world.noted(notes.Resumed)] == [(True, 0)]


def test_sigterm_that_nothing_allows_is_a_fault_and_the_shard_stops_at_once():
    call = _streaming(world := _world(min_shards=3))
    world.hosts[2].terminate(back_after_s=5)
    assert not world.run_for(0.5).hosts[2].service.alive
    (report,) = world.reports
    assert (report.fault.cause, report.fault.rank) == (Cause.DISCONNECTED, 2)
    assert report.fault.detail.startswith("it was told to stop, and no standby can take its rank")
    _finish(world, call)


def test_streams_go_on_while_a_newcomer_loads_and_a_long_change_turns_readiness_off():
    call = _streaming(world := _world(min_shards=2, standby=1))
    world.hosts[3].load_parts = world.hosts[0].load_parts = 50
    assert not world.drain(world.hosts[1])
    tokens = len(call.tokens)
    assert len(world.run_for(4).calls[0].tokens) > tokens + 100
    world.run_until(lambda: world.noted(notes.Resumed))
    assert world.noted(notes.Resumed)[0].pause_s < 0.2
    assert not world.drain(world.hosts[2])
    assert (world.run_for(2).ready, world.lifecycle.summary) == (True, "changing")
    assert (world.run_for(2).ready, world.lifecycle.summary) == (False, "changing")
    _finish(world, call)
    assert "it was drained" in str(*_missing(world))
    assert "add a shard first" in world.drain(world.hosts[0])


def test_a_drain_that_does_not_fit_is_taken_back():
    call = _streaming(world := _world(blocks={2: 0}))
    assert not world.drain(world.hosts[1])
    _finish(world, call)
    assert (world.members, world.reports, world.times("remove")) == (world.hosts, [], [])
    assert "host1:1 stays in the group: rank" in _complaints(world)[-1]


@pytest.mark.parametrize("flaw", ["weights", "kill", "hang"])
def test_a_newcomer_that_cannot_load_costs_the_group_nothing(flaw):
    call = _streaming(world := _world(start_timeout_s=2))
    world.hosts[1].inject("lose_node")
    _until_size(world, 2)
    host = world.add_shard()
    if flaw == "weights":
        host.weights_id = "others"
    else:
        host.defects = {"load": flaw}
    _finish(world.run_for(60), call)
    assert (world.lifecycle.epoch.number, len(world.members)) == (2, 2)
    assert 2 <= host.service.keeper.heartbeat([]).worker_id <= 6


def _with_files(**flags):
    """Shards are asked to verify their weights only if the model has files."""
    call = _streaming(world := _world(**flags))
    world.lifecycle.model = replace(world.lifecycle.model, pin_key=b"key")
    return world, call


def test_a_drain_is_refused_before_any_pause_if_a_member_could_not_load_again():
    world, call = _with_files()
    world.hosts[0].weights_id = "edited"
    assert not world.drain(world.hosts[2])
    world.run_for(1)
    assert (world.lifecycle.epoch.number, world.members) == (1, world.hosts)
    assert "host0:1 could not load its new slice. its files have changed" in _complaints(world)[-1]
    # The one whose files have changed may leave.
    assert not world.drain(world.hosts[0])
    _until_size(world, 2)
    _finish(world, call)


def test_a_group_does_not_grow_until_its_members_can_load_again():
    world, call = _with_files()
    world.hosts[1].inject("lose_node")
    _until_size(world, 2)
    world.hosts[0].weights_id = "edited"
    world.add_shard()
    _finish(world.run_for(60), call)
    assert (world.lifecycle.epoch.number, len(world.members)) == (2, 2)
    assert 1 <= sum("The group stays as it is" in complaint for complaint in _complaints(world)) <= 4
    world.hosts[0].weights_id = "weights"
    _until_size(world, 3)


def _with_gpus(count, **flags):
    world = _world(None, device="cuda", **flags)
    for host in world.hosts:
        host.machine.gpus.extend(f"gpu{index}" for index in range(count))
    return world


def _gpus(world):
    return [member.gpu for member in world.lifecycle.roster.members]


@pytest.mark.parametrize("standby", [0, 1])
def test_under_serve_a_gpu_that_no_longer_works_is_left_out_until_it_does(standby):
    call = _streaming(world := _with_gpus(3, standby=standby))
    world.cluster.broken_gpus.add("gpu1")
    world.hosts[1].inject("device_error")
    _until_size(world, 2)
    assert _gpus(world) == ["gpu0", "gpu2"]
    _finish(world.run_for(100), call)
    assert (len(world.reports), world.lifecycle.epoch.number) == (2, 3)
    assert 3 <= sum(injury.job == "load" for injury in world.cluster.injuries) <= 6
    world.cluster.broken_gpus.clear()
    _until_size(world, 3, limit_s=300)
    assert (_gpus(world), len(world.reports)) == (["gpu0", "gpu1", "gpu2"], 2)


def test_a_spare_gpu_takes_the_place_of_one_that_no_longer_works():
    call = _streaming(world := _with_gpus(4, standby=1))
    world.cluster.broken_gpus.add("gpu1")
    world.hosts[1].inject("device_error")
    _finish(world, call)
    assert (_gpus(world), world.times("shrink")) == (["gpu0", "gpu3", "gpu2"], [])


def test_a_standby_that_takes_over_a_gpu_loads_only_once_it_is_free():
    call = _streaming(world := _with_gpus(3, standby=1, min_shards=3))
    assert not world.drain(world.hosts[1])
    _finish(world, call)
    assert (_gpus(world), world.cluster.seen["loads ahead"], world.reports) == (["gpu0", "gpu1", "gpu2"], 0, [])


@pytest.mark.parametrize(("count", "broken"), [(2, set()), (3, {"gpu2"})])
def test_a_server_starts_on_the_gpus_that_it_has(count, broken):
    world = _with_gpus(count)
    world.cluster.broken_gpus = broken
    assert _until_size(world, 2) < 3
    assert _gpus(world) == ["gpu0", "gpu1"]
    assert [each.rank for each in _missing(world)] == [2]


def test_a_first_start_waits_half_the_start_timeout_for_a_shard():
    world = _world(start_timeout_s=20)
    world.hosts[0].service.die()
    assert 10 < _until_size(world, 2) < 11
    world.hosts[0].start_service()
    _until_size(world, 3)
    assert (world.members, world.reports) == (world.hosts, [])


def test_a_group_of_mixed_arithmetic_keeps_its_size():
    world = _with_gpus(3, deterministic=True)
    for host in world.hosts:
        host.machine.gpu_names.update({"gpu0": "A100", "gpu1": "A100", "gpu2": "H100"})
    assert "the group cannot shrink and keep its tokens" in _complaints(world.serve())[0]
    assert "the group needs 3" in world.drain(world.hosts[1])


@pytest.mark.parametrize("blocks", [100, 200])
def test_a_survivors_cache_is_not_trusted_once_its_blocks_have_new_numbers(blocks):
    call = _streaming(world := _world(blocks={3: 150}, min_shards=3))
    world.hosts[1].inject("kill")
    for host in world.hosts:
        host.blocks_by_size = {3: blocks}
    _finish(world, call)
    assert world.noted(notes.Resumed)[-1].recomputed_tokens == 0
