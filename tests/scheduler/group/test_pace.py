"""When a rank counts as slow, and what follows. These run in the simulation."""

import itertools
import random

import pytest

from phalanx.scheduler.group import notes
from tests.simulation.model import alone, make_request
from tests.simulation.world import World


def _loaded(gpus=0, slowness=(), **flags):
    """Steps are long, so that a minute has few of them."""
    world = World(**{"device": "cuda" if gpus else "auto", "heartbeat_timeout_s": 5} | flags)
    world.cluster.step_s = 0.05
    for host, usual in itertools.zip_longest(world.hosts, slowness, fillvalue=1):
        host.machine.gpus.extend(f"gpu{index}" for index in range(gpus))
        host.slowness = lambda job, usual=usual: usual
    call = world.serve().submit(make_request("open", max_tokens=300))
    return world.run_for(3), call


def _marks(world):
    return [member.describe().get("slow", False) for member in world.lifecycle.roster.members]


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_slow_rank_is_named_once_and_cleared_when_it_recovers(gpus):
    world, _ = _loaded(gpus, slowness=(2, 1))
    world.hosts[1].slowness = lambda job: 12
    world.run_until(lambda: world.noted(notes.Slow), limit_s=25)
    world.run_for(15)
    assert [(note.rank, note.ratio) for note in world.noted(notes.Slow)] == [(1, 6)]
    assert _marks(world) == [False, True]
    world.hosts[1].slowness = lambda job: 1
    world.run_until(lambda: world.noted(notes.NoLongerSlow), limit_s=25)
    assert _marks(world) == [False, False] and not world.times("fence")


def _all_slow(world):
    for host in world.hosts:
        host.slowness = lambda job: 8


def _a_blip(world):
    world.hosts[1].slowness = lambda job, until=world.clock.now + 4: 8 if world.clock.now < until else 1


def _only_steps(world):
    world.hosts[0].slowness = lambda job: 5 if job == "step" else 1


def _busy_cores(world):
    rng = random.Random(0)
    for host, share in zip(world.hosts, (1, 2, 1), strict=True):
        host.slowness = lambda job, share=share: share * rng.choice((1, 1, 1, 2, 12))


@pytest.mark.parametrize("disturb", [_all_slow, _a_blip, _only_steps, _busy_cores])
def test_no_rank_is_slow_and_few_canaries_are_spent_on_finding_that_out(disturb):
    world, _ = _loaded(standby=1)
    disturb(world)
    world.run_for(45)
    assert not world.noted(notes.Slow) and not world.times("fence")
    assert world.cluster.seen["canaries"] < 16


def test_a_rank_that_was_always_slower_is_not_slow():
    world, _ = _loaded(slowness=(1, 5))
    assert not world.run_for(45).noted(notes.Slow)


@pytest.mark.parametrize(
    ("gpus", "flags", "is_replaced"),
    [(0, {}, True), (3, {}, True), (2, {}, False), (0, {"replace_slow_ranks": False}, False)],
)
def test_a_standby_takes_over_by_a_planned_change_unless_it_would_get_the_same_gpu(gpus, flags, is_replaced):
    world, call = _loaded(gpus, standby=1, **flags)
    world.hosts[1].slowness = lambda job: 6
    world.run_for(15)
    assert (world.members[1] is world.hosts[2], _marks(world)[1]) == (is_replaced, not is_replaced)
    if is_replaced:
        world.run_until(lambda: call.end)
        assert call.tokens == alone(call.request)
        assert [(note.planned, note.recomputed_tokens) for note in world.noted(notes.Resumed)] == [(True, 0)]
    assert not world.reports


def test_a_seat_that_stays_slow_is_given_away_ever_less_often():
    world = World(standby=1, heartbeat_timeout_s=20, step_timeout_s=20).serve().run_for(3)
    world.hosts[1].slowness = world.hosts[2].slowness = lambda job: 6
    changes = world.run_for(500).times("fence")
    assert [round((later - earlier) / 60) for earlier, later in itertools.pairwise(changes)] == [1, 2, 4]
