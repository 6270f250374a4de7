"""The scheduler's part in choosing kernels, over simulated shards."""

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import DeviceConfig
from phalanx.scheduler.group.choices import BUDGET_S, KernelChoices
from tests.simulation.world import World


def new_world(seed=0, **flags):
    world = World(seed, {"remote": True}, **{"tune_kernels": True, "tensor_parallel_size": 3} | flags)
    for host in world.hosts:
        host.fastest = {"linear 8x8": f"host {host.index}'s", f"linear {host.index % 2}x8": f"host {host.index}'s"}
    return world


def given(host):
    return {case: choice.ranges[0].candidate for case, choice in host.joins[-1].tuning.choices.items()}


ALL = {"linear 8x8": "host 0's", "linear 0x8": "host 0's", "linear 1x8": "host 1's"}


def test_uneven_ranks_and_a_standby_get_one_table_and_only_the_first_start_times():
    world = new_world(standby=1).serve()
    assert [given(host) for host in world.hosts[:3]] == [ALL] * 3
    assert all(host.joins[-1].may_time_group for host in world.hosts[:3])
    world.run_for(3).hosts[1].inject("kill")
    world.run_until(lambda: world.reports and world.ready)
    assert world.cluster.seen["timings"] == 3
    for host in world.members:
        join = host.joins[-1]
        assert (given(host), join.tuning.may_time, join.may_time_group) == (ALL, False, False)
        assert join.group_choices["all_reduce 3 ranks"].ranges[0].candidate == "rank 0's"
    assert world.hosts[3] in world.members


def test_a_smaller_group_times_nothing():
    world = new_world(min_shards=2).serve()
    world.run_for(3).hosts[2].inject("cut", lasting_s=100)
    world.run_until(lambda: world.ready and len(world.members) == 2)
    assert world.cluster.seen["timings"] == 3
    assert not any(host.joins[-1].may_time_group or host.joins[-1].tuning.may_time for host in world.members)


def test_each_kind_of_card_has_its_own_table():
    world = new_world()
    world.hosts[1].machine.processor = world.hosts[2].machine.processor = "another"
    first, second, third = map(given, world.serve().hosts)
    assert first == {"linear 8x8": "host 0's", "linear 0x8": "host 0's"}
    assert second == third == {"linear 8x8": "host 1's", "linear 0x8": "host 2's", "linear 1x8": "host 1's"}


def test_a_winner_that_is_wrong_on_another_rank_is_given_to_none_and_costs_no_load():
    world = new_world()
    world.hosts[2].bad_candidates = {"linear/host 0's": "wrong"}
    assert all("host 0's" not in given(host).values() for host in world.serve().hosts)
    assert (world.cluster.seen["loads"], world.reports, world.lifecycle.fallbacks.reasons) == (3, [], {})
    assert world.lifecycle.choices.passed_over == {"linear/host 0's": "on rank 2, it is wrong"}


@pytest.mark.parametrize("on_failure", ["recover", "exit"])
@pytest.mark.parametrize("seed", range(4))
def test_candidates_that_end_every_worker_do_not_end_a_first_start(seed, on_failure):
    world = new_world(seed, max_restarts=0, start_timeout_s=5, on_failure=on_failure)
    bad = {"linear/a": "kill", "linear/b": "device_error", "linear/c": "hang", "attention/d": "exception"}
    for host in world.hosts:
        host.bad_candidates = bad
    world.run_until(lambda: world.ready or world.exit_code is not None, limit_s=300)
    assert world.ready and len(world.reports) >= len(bad)
    assert world.lifecycle.choices.passed_over.keys() == bad.keys() and not world.lifecycle.fallbacks.reasons
    assert [given(host) for host in world.hosts] == [ALL] * 3


def test_the_budget_covers_every_epoch_of_a_start():
    choices = KernelChoices(DeviceConfig())
    for number, seconds in ((1, 10), (1, 30), (1, 20), (2, 15)):
        assert not list(choices.hear(pb.WorkerStatus(epoch=pb.Epoch(number=number), tuning_s=seconds), 0))
    assert choices.for_rank(pb.Machine(), "").budget_s == BUDGET_S - 45


def test_timing_is_on_by_default_only_on_gpus():
    assert [KernelChoices(DeviceConfig()).is_enabled(device) for device in ("cuda", "cpu")] == [True, False]
    assert not KernelChoices(DeviceConfig(tune_kernels=False)).is_enabled("cuda")
    world = new_world(tune_kernels=None).serve()
    assert not world.cluster.seen["timings"] and not world.hosts[0].joins[-1].may_time_group
