"""Runs of decode steps: the batcher's random trials with runs, and when a server makes them."""

import pytest

from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Token
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.step_encoder import _Sent
from phalanx.scheduler.sampling import JSON_OBJECT
from tests.scheduler.engine import test_batcher
from tests.scheduler.engine.test_batcher import Trial, run_trials
from tests.scheduler.engine.test_not_finite import DamagedTrial
from tests.scheduler.engine.test_spoiled import DamagingHybridTrial
from tests.scheduler.engine.test_states import HybridTrial
from tests.simulation.model import Oracle, alone, make_request, random_request
from tests.simulation.runs import Running
from tests.simulation.states import shorten_intervals
from tests.simulation.world import World


class _RunningTrial(Trial):
    """Comes last among a trial's bases."""

    def _open_epoch(self):
        super()._open_epoch()
        self._engine.max_model_len = self._longest

    def _send(self):
        for step in self._engine.in_flight:
            if self._rng.random() < 0.7:
                step.end_hold()
        super()._send()

    def _check_step(self, batch):
        if (run := self._engine.in_flight[-1].batch).steps == 1:
            return super()._check_step(batch)
        assert max(stop for _, stop, _ in batch) < self._longest, "a run passes the context's end"
        self.seen["runs"] += 1
        self.seen["runs sent ahead"] += len(self._sent) == 2
        self.seen["runs past a last token"] += any(each.scheduled >= each.run_limit for each in run.followers)
        return super()._check_step([(start, start + 1, table) for start, _, table in batch])

    def _answer(self):
        step = self._engine.in_flight[0]
        super()._answer()
        self._engine.runs.timing.on_timed(step.batch, self._rng.choice((0.001, 0.01, 0.015)))
        self.seen["runs ended early"] += step.steps_run < step.batch.steps

    def _take_outputs(self):
        return [
            (each, token)
            for each, output in super()._take_outputs()
            for token in ([Token(token, None, "") for token in output] if isinstance(output, list) else [output])
        ]


def _request_that_runs(rng, name, max_model_len, max_tokens, grammars, tenant):
    """Few have grammars, and most come to an end token."""
    usual = random_request(rng, name, max_model_len, max_tokens, grammars and rng.random() < 0.2, tenant)
    ending = {"max_tokens": 30, "stop_token_ids": list(range(1, 1000, 30)), "ignore_eos": False}
    return (
        make_request(name, usual.prompt, max_model_len, tenant, **vars(usual.sampling) | ending) if name % 4 else usual
    )


def _play(base, seeds, monkeypatch):
    shorten_intervals(monkeypatch.setattr)
    monkeypatch.setattr(test_batcher, "random_request", _request_that_runs)
    model = type("Model", (Running, base.new_model), {})
    trial = type("Trial", (_RunningTrial,) if base is Trial else (base, _RunningTrial), {"new_model": model})
    return run_trials(trial, seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "seeds"), [(Trial, 40), (HybridTrial, 25), (DamagedTrial, 20)])
def test_each_request_gets_the_tokens_that_it_would_alone(base, seeds, monkeypatch):
    seen = _play(base, seeds, monkeypatch)
    names = ("runs", "runs sent ahead", "runs ended early", "preemptions", "cancels in flight", "right guesses")
    assert [name for name in names if not seen[name]] == [], seen


@pytest.mark.large
@pytest.mark.parametrize("base", [Trial, HybridTrial, DamagedTrial, DamagingHybridTrial])
def test_many_more_trials(base, monkeypatch):
    assert _play(base, 200, monkeypatch)["runs past a last token"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (Sequence, "room_to_run", lambda *_: 16, "context's end|wrong tokens|a run has masks"),
        (_Sent, "stride", property(lambda self: 0, lambda *_: None), "wrong tokens"),
    ],
)
def test_the_trials_catch_a_planted_bug(owner, name, planted, symptom, monkeypatch):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match=symptom):
        _play(Trial, 100, monkeypatch)


def _serve(step_s=0.007, **flags):
    world = World(**{"tensor_parallel_size": 1, "num_scheduler_steps": 8, "check_interval_s": 0} | flags)
    world.cluster.step_s, world.hosts[0].max_blocks = step_s, 4000
    return world.serve()


def _finish(world, *requests):
    """Returns the steps in each message that they took."""
    world.cluster.batches.clear()
    calls = list(map(world.submit, requests))
    world.run_until(lambda: all(call.end for call in calls) and not world.engine.in_flight)
    assert [call.tokens for call in calls] == list(map(alone, requests))
    return [batch.steps for batch in world.cluster.batches.values()]


@pytest.mark.parametrize(("step_s", "steps"), [(0.001, 8), (0.007, 7), (0.018, 5), (0.04, 2), (0.08, 1)])
def test_a_run_is_sized_by_the_time_of_a_step_and_ends_with_the_last_token(step_s, steps):
    lengths = _finish(_serve(step_s), make_request("a", max_tokens=62))
    assert lengths[0] == 1 and sum(lengths) == 62
    assert set(lengths[5:-1]) == {steps}


def test_the_flag_caps_a_run():
    assert max(_finish(_serve(num_scheduler_steps=1), make_request("a", max_tokens=30))) == 1
    assert max(_finish(_serve(num_scheduler_steps=3), make_request("a", max_tokens=30))) == 3
    assert Config.of("fake", num_scheduler_steps=40).batch.num_scheduler_steps == 16


@pytest.mark.parametrize("after_s", [0.2, 0.21, 0.22, 0.23])
def test_a_new_request_waits_for_one_run_and_two_steps_at_most(after_s):
    world = _serve(num_scheduler_steps=5)
    world.submit(make_request("a", max_tokens=200))
    arrived_at, call = world.run_for(after_s).clock.now, world.submit(make_request("b", [4, 5]))
    world.run_until(lambda: call.tokens)
    assert len(call.tokens) == 1 and world.clock.now - arrived_at < (5 + 2 + 1) * 0.008


def test_the_ranks_never_wait_between_runs():
    world = _serve()
    started = world.clock.now
    _finish(world, make_request("a", max_tokens=200))
    assert world.clock.now - started < 200 * 0.008 + 0.02


def test_sequences_that_end_all_the_time_do_not_stop_the_runs_of_a_large_batch():
    lengths = _finish(
        _serve(num_scheduler_steps=5), *(make_request(index, [index], max_tokens=20 + index) for index in range(64))
    )
    assert set(lengths[5:12]) == {5}


def test_no_run_holds_a_mask_or_passes_min_tokens():
    world = _serve()
    assert (
        max(_finish(world, make_request("a", max_tokens=20), make_request("b", max_tokens=20, constraint=JSON_OBJECT)))
        == 1
    )
    _finish(world, make_request("c", max_tokens=40, min_tokens=17, ignore_eos=False, stop_token_ids=[]))
    assert any(batch.steps > 1 for batch in world.cluster.batches.values())
    for batch in world.cluster.batches.values():
        (chunk,) = batch
        assert batch.steps == 1 or chunk.sequence.biases_at(chunk.start + 1) is chunk.sequence.biases_at(chunk.stop)


def _ending_with_a_block():
    """Its end token is the last of its second block, and comes in the middle of a run."""
    requests = (make_request(seed, [seed] * 10, seed=seed, max_tokens=99, ignore_eos=False) for seed in range(1, 1000))
    return next(request for request in requests if len(alone(request)) == 22)


def test_a_block_that_a_run_left_unfinished_is_not_cached(monkeypatch):
    def cached_for_the_next_turn():
        _finish(world := _serve(num_scheduler_steps=5), request := _ending_with_a_block())
        _finish(world, make_request("next", [*request.prompt, *alone(request), 1, 2]))
        return world.calls[-1].sequence.cached_tokens

    assert cached_for_the_next_turn() == 16
    monkeypatch.setattr(Sequence, "cut_run", lambda *_: None)
    with pytest.raises(AssertionError, match="garbage"):
        cached_for_the_next_turn()


def test_a_sequence_that_starts_over_during_a_run_that_ends_early_keeps_its_new_prefill():
    world, request = _serve(num_scheduler_steps=5), _ending_with_a_block()
    call, in_flight, end = world.submit(request), world.engine.in_flight, len(request.prompt) + len(alone(request))
    world.run_until(lambda: in_flight and any(stop >= end for stop in in_flight[0].batch.stops))
    (run,) = in_flight
    world.engine.distrust_cache()
    world.run_until(lambda: len(in_flight) == 2)
    world.run_until(lambda: call.end)
    assert run.steps_run < run.batch.steps
    assert call.tokens == alone(request)


def test_another_request_finds_the_blocks_that_a_run_has_just_filled():
    world = _serve()
    call = world.submit(make_request("a", max_tokens=200))
    world.run_until(lambda: len(call.tokens) >= 45)
    follower = world.submit(make_request("b", [*call.request.prompt, *call.tokens[:45], 7]))
    assert world.run_until(lambda: follower.end) and follower.sequence.cached_tokens == 48


def test_right_guesses_come_before_runs():
    world, request = _serve(), make_request("a", max_tokens=200)
    world.engine.speculator.spare_tokens = 16
    world.engine.speculator.new_guesser = lambda each, _: Oracle(world.clock.rng, alone(request), each)
    assert sum(_finish(world, request)) < 150


def test_text_that_repeats_in_short_phrases_gets_single_steps_until_it_stops_repeating():
    def yields_to_runs_after(token_ids):
        for token_id in token_ids:
            sequence.schedule(sequence.wanted)
            sequence.commit(token_id)
        speculator.guesses(0.15)
        return speculator.yields_to_runs(0.15)

    world = _serve()
    call, speculator = world.submit(make_request("a", range(100), max_tokens=999)), world.engine.speculator
    world.run_until(lambda: call.tokens)
    sequence, speculator.spare_tokens = call.sequence, 16
    assert yields_to_runs_after(range(200, 220))
    # No guess is open after the last of these tokens, so only hindsight shows what a run would have lost.
    assert not yields_to_runs_after([*range(10, 17), 300])
    assert yields_to_runs_after(range(400, 420))
