"""Drafters that are right, wrong or lying change no token, and cost next to nothing unless they pay."""

import json
import random
from collections import Counter

import pytest

from tests.simulation.checks import check
from tests.simulation.cluster import Flaw
from tests.simulation.drafter import Talent
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.model import alone, make_request
from tests.simulation.resize_schedules import ResizeSchedule
from tests.simulation.schedules import Schedule
from tests.simulation.world import World

METHODS = ("draft_model", "mtp")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seeds"), [(Schedule, 66), (MirrorSchedule, 15), (ResizeSchedule, 9)])
def test_every_schedule_keeps_the_rules_with_a_drafter(kind, seeds):
    seen = Counter()
    for seed in range(seeds):
        rng, schedule = random.Random(seed), kind(seed)
        talent = Talent(right=rng.choice((0, 0.8, 0.8, 1)), lies=rng.random() < 0.3)
        world = schedule.world.use_drafter(talent, rng.choice(METHODS), adaptive=rng.random() < 0.3)
        try:
            check((schedule.with_states() if rng.random() < 0.3 else schedule).play())
        except Exception as error:
            error.add_note(f"In schedule {seed}, after {world.cluster.injuries}")
            raise
        counts = world.engine.speculator.acceptance
        seen.update(right=counts.drafter_accepted, wrong=counts.drafter_guessed - counts.drafter_accepted)
    assert min(seen["right"], seen["wrong"]) > 10


def _serve(talent, method="draft_model", **flags):
    """A step takes 20 ms, and each of its tokens 0.5 ms more."""
    world = World(0, tensor_parallel_size=1, check_interval_s=0, **flags)
    world.cluster.token_s, world.hosts[0].max_blocks = 0.0005, 1000
    return (world.use_drafter(talent, method) if talent else world).serve()


def _time(world, calls=1, at_once=1, prompt_len=40, max_tokens=200):
    started = world.clock.now
    for _ in range(calls):
        rng = random.Random(len(world.calls))
        prompts = [rng.choices(range(1000), k=prompt_len) for _ in range(at_once)]
        sent = [world.submit(make_request(rng.random(), prompt, max_tokens=max_tokens)) for prompt in prompts]
        world.run_until(lambda sent=sent: all(call.end for call in sent))
        assert all(call.tokens == alone(call.request) for call in sent)
    return world.clock.now - started


@pytest.mark.parametrize("method", METHODS)
def test_a_good_drafter_pays_from_the_first_request_and_after_a_recovery(method):
    plain_s, world = _time(_serve(None)), _serve(Talent(), method)
    assert plain_s / _time(world) > 1.7
    world.members[0].service.worker.kill()
    world.run_until(lambda: not world.ready).serve()
    assert plain_s / _time(world) > 1.7


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("talent", "traffic"),
    [
        (Talent(right=0), {"calls": 3}),
        (Talent(right=0, lies=True), {"calls": 3}),
        (Talent(right=0.9, pass_s=0.03, token_s=0.0005), {"calls": 3}),
        (Talent(right=0.2), {"calls": 3, "at_once": 3}),
        (Talent(), {"calls": 12, "prompt_len": 900, "max_tokens": 12}),
        (Talent(), {"at_once": 12, "max_tokens": 60}),
    ],
    ids=["wrong", "lying", "slow", "poor", "short replies", "load"],
)
def test_a_drafter_that_cannot_pay_costs_under_3_percent(method, talent, traffic):
    assert _time(_serve(talent, method), **traffic) < 1.03 * _time(_serve(None), **traffic)


def test_a_drafter_that_was_stopped_is_tried_again():
    world = _serve(talent := Talent(right=0))
    wrong_s = _time(world, max_tokens=100)
    assert not world.engine.speculator.drafts.is_active
    talent.right = 0.8
    _time(world, max_tokens=300)
    assert _time(world, max_tokens=100) < wrong_s / 1.7


@pytest.mark.parametrize("after_s", [0.6, 1.2])
def test_a_machine_that_slows_down_for_a_while_does_not_stop_a_good_drafter(after_s):
    world = _serve(Talent())
    world.clock.after(after_s, setattr, world.cluster, "step_s", 0.1)
    world.clock.after(after_s + 0.8, setattr, world.cluster, "step_s", 0.02)
    _time(world)
    assert world.engine.speculator.acceptance.drafter_accepted > 100


def test_a_draft_model_reads_more_of_a_long_prompt_as_its_guesses_pay():
    world = _serve(Talent(token_s=0.0002, needs_tokens=600))
    _time(world, prompt_len=700, max_tokens=300)
    assert world.cluster.seen["new lanes"] > 1
    assert world.members[0].service.worker.drafter.lanes[0].first < 400


def test_a_request_that_keeps_crashing_the_drafter_goes_on_without_it():
    world = _serve(Talent())
    world.hosts[0].flaw = Flaw("exception", lambda step: step.HasField("drafting"))
    _time(world, max_tokens=100)
    assert len(world.reports) == 2


def test_the_method_ngram_loads_no_head():
    world = World(0, speculative_config=json.dumps({"method": "ngram"}))
    world.cluster.talent = Talent()
    assert not world.serve().lifecycle.placement.limits.has_drafter
