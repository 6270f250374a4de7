"""Drafters that are right, wrong or lying change no token, and cost next to nothing unless they pay."""

import json
import random
from collections import Counter

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.drafting.payoff import Payoff
from phalanx.scheduler.group import notes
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
    """A step takes 20 ms, and each of its tokens 0.5 ms more. Plain steps come in runs."""
    world = World(0, tensor_parallel_size=1, check_interval_s=0, num_scheduler_steps=8, **flags)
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


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("max_tokens", [10, 41, 100])
@pytest.mark.parametrize("lies", [False, True])
def test_a_useless_drafter_costs_each_short_request_under_3_percent(method, max_tokens, lies):
    plain, world = _serve(None), _serve(Talent(right=0, lies=lies), method)
    for _ in range(min(200 // max_tokens, 4)):
        assert _time(world, max_tokens=max_tokens) < 1.03 * _time(plain, max_tokens=max_tokens)
    assert bool(world.engine.speculator.acceptance.drafter_guessed) == (max_tokens > 10)


def test_a_drafter_is_lent_nothing_for_replies_that_keep_ending_early():
    payoff = Payoff(is_head=False)
    payoff.lend([(1, 4000)])
    assert payoff.affords_lane
    for _ in range(2):
        payoff.on_reply(5)
    for written, affords in (1, False), (50, True):
        payoff.lend([(written, 4000)])
        assert payoff.affords_lane == affords


def test_only_the_first_slow_reading_of_a_draft_model_is_excused():
    payoff = Payoff(is_head=False)
    payoff.on_plain_step("load", 0.3, 3)
    slow = pb.Drafts(passes=1, seconds=0.3, catch_up_s=0.3, caught_up_tokens=40)
    assert payoff.on_drafts(slow) < 0.5 < payoff.on_drafts(slow)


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


def test_a_drafter_that_crashes_every_request_is_given_a_rest():
    world = _serve(Talent())
    world.hosts[0].flaw = Flaw("exception", lambda step: step.HasField("drafting"))
    _time(world, calls=4, max_tokens=70)
    assert len(world.reports) == 3 and not world.engine.speculator.drafts.is_active


def test_a_head_keeps_the_text_of_a_prefix_hit_and_of_no_other_request():
    world = _serve(Talent(), "mtp")
    first, other = (random.Random(seed).choices(range(1000), k=100) for seed in range(2))

    def lane_of(prompt):
        call = world.submit(make_request(len(world.calls), prompt, max_tokens=40))
        world.run_until(lambda: call.end)
        lanes = world.members[0].service.worker.drafter.lanes
        ((number, lane),) = (each for each in lanes.items() if each[1].sequence is call.sequence)
        return number, lane.first, call.sequence.cached_tokens

    assert list(map(lane_of, (first, other))) == [(0, 0, 0), (1, 0, 0)]
    assert lane_of([*first, *world.calls[0].tokens, 5, 6]) == (0, 0, 128)
    assert lane_of([*other[:70], *first]) == (1, 0, 64)
    assert lane_of(first[1:]) == (2, 0, 0)


@pytest.mark.parametrize(
    ("blocks", "head_blocks", "flags", "is_dropped"),
    [
        (300, 300, {}, True),
        (300, 50, {}, True),
        (300, 50, {"max_model_len": 4096}, True),
        (300, 40, {}, False),
        # The context fits in neither case.
        (200, 20, {}, False),
        (200, 100, {}, True),
    ],
)
def test_a_default_head_gives_way_to_the_context(blocks, head_blocks, flags, is_dropped):
    world = World(0, **flags).use_drafter(Talent(blocks=head_blocks), "mtp")
    world.hosts[1].max_blocks, world.hosts[0].max_blocks = blocks, 1000
    placement = world.serve().lifecycle.placement
    assert world.ready and not world.reports
    assert (len(world.noted(notes.HeadDropped)), placement.limits.has_drafter) == (is_dropped, not is_dropped)
    assert placement.num_blocks == blocks - head_blocks * (not is_dropped)


def test_a_head_that_was_asked_for_and_does_not_fit_stops_the_start():
    world = World(0, speculative_config='{"method": "mtp"}').use_drafter(Talent(blocks=256), "mtp").serve()
    assert world.exit_code == 1 and "no room" in world.reports[0].fault.detail


@pytest.mark.parametrize("smaller_blocks", [40, 280])
def test_a_group_that_shrinks_does_without_its_head_until_it_grows_back(smaller_blocks):
    world = World(0, min_shards=1, shrink_after_s=0, standby=0).use_drafter(Talent(blocks=40), "mtp")
    for host in world.hosts:
        host.blocks_by_size = {1: smaller_blocks, 2: 400}
    call = world.serve().submit(make_request(1, [3, 4, 5], max_tokens=300))
    world.run_until(lambda: len(call.tokens) > 10).members[1].service.worker.kill()
    world.run_until(lambda: world.ready and len(world.members) == 1)
    assert not world.lifecycle.placement.limits.has_drafter and world.noted(notes.HeadDropped)[0].shards == 1
    world.run_until(lambda: call.end and world.lifecycle.summary == "serving" and len(world.members) == 2)
    assert world.lifecycle.placement.limits.has_drafter and call.tokens == alone(call.request)


def test_the_method_ngram_loads_no_head():
    world = World(0, speculative_config=json.dumps({"method": "ngram"}))
    world.cluster.talent = Talent()
    assert not world.serve().lifecycle.placement.limits.has_drafter
