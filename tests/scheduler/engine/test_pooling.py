"""Requests that pool: on a decoder under the batcher's random trials, and on an encoder."""

import math
import random
from array import array
from collections import Counter

import pytest

from phalanx.errors import InvalidRequestError, NotFiniteError, QuarantinedError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine, Pooled, Token
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.request import Limits, Pool, new_pool_requests
from tests.scheduler.engine import test_batcher
from tests.scheduler.engine.test_batcher import Trial, run_trials
from tests.scheduler.engine.test_states import HybridTrial
from tests.scheduler.engine.test_weights import ADAPTERS, SETS, Slots
from tests.simulation.model import VOCAB_SIZE, PagedModel, random_request
from tests.simulation.states import shorten_intervals

LIMITS = Limits(64, VOCAB_SIZE, frozenset())


def _add(total, tokens, first):
    """The result depends on each token, on its position and on their order, and a float32 holds it exactly."""
    for position, token in enumerate(tokens, first):
        total = hash((total, position, token)) % 2**20
    return total


def _packed(number):
    return array("f", [number]).tobytes()


def _number(vector):
    return int(array("f", vector)[0]) if vector else 0


def _pooled_alone(request):
    first = request.task.first_position
    return _add(request.task.second_segment_start, request.prompt[first:], first)


class PoolingModel(PagedModel):
    def step(self, step, masks=None):
        result, lengths = super().step(step, masks), array("i", step.query_lens)
        assert not step.sampled
        for entry in step.pooling:
            context, first = self.contexts[entry.sequence], entry.first_position
            assert first >= len(context) - lengths[entry.sequence], "a position to pool was skipped"
            result.pooled.append(_packed(_add(_number(entry.sums), context[first:], first)))
        return result


class Pooling:
    """Mixed into a trial, to which a vector looks like one token."""

    def _open_epoch(self):
        self._engine.pools = True
        super()._open_epoch()

    def _expected(self, sequence):
        return [_pooled_alone(sequence.request)]

    def _answer(self):
        self.seen["sums sent back"] += any(entry.sums for entry in self._sent[0].pooling)
        super()._answer()

    def _take_outputs(self):
        return [(each, Token(_number(pooled.values), None, "stop")) for each, pooled in super()._take_outputs()]


class PoolingTrial(Pooling, Trial):
    new_model = PoolingModel


class HybridPoolingTrial(Pooling, HybridTrial):
    new_model = PoolingModel


def _pool_request(rng, name, max_model_len, max_tokens, grammars, tenant):
    prompt = random_request(rng, name, max_model_len + 1, 1).prompt
    first = rng.choice((0, len(prompt) - 1, rng.randrange(len(prompt))))
    limits = Limits(max_model_len, VOCAB_SIZE, frozenset())
    return new_pool_requests(str(name), [(prompt, Pool(first))], limits, tenant)[0]


@pytest.fixture
def pooling_trials(monkeypatch):
    shorten_intervals(monkeypatch.setattr)
    monkeypatch.setattr(test_batcher, "random_request", _pool_request)


@pytest.mark.slow
@pytest.mark.usefixtures("pooling_trials")
@pytest.mark.parametrize(
    ("trial", "seeds"),
    [(PoolingTrial, 50), (HybridPoolingTrial, 25), pytest.param(PoolingTrial, 600, marks=pytest.mark.large)],
)
def test_a_decoder_adds_each_position_once_and_in_order_through_chunks_and_faults(trial, seeds):
    seen = run_trials(trial, seeds)
    for name in ("sums sent back", "prefix hits", "steps sent ahead", "steps alone", "restores"):
        assert seen[name] >= 3, name


@pytest.mark.usefixtures("pooling_trials")
def test_the_trials_catch_sums_that_are_lost(monkeypatch):
    commit_sums = Sequence.commit_sums
    monkeypatch.setattr(Sequence, "commit_sums", lambda self, sums, stop: commit_sums(self, b"", stop))
    with pytest.raises(AssertionError, match="wrong tokens"):
        run_trials(PoolingTrial, 20)


def _serving(is_encoder=True, ranks=1, max_step_tokens=64, max_seqs=16):
    engine = Engine(Config.of("fake"))
    engine.refusal, engine.pools, engine.is_encoder = "", True, is_encoder
    engine.clear_cache(0 if is_encoder else 20)
    engine.open_epoch(pb.Epoch(run_id="run", number=1), max_step_tokens, max_seqs, ranks=ranks)
    return engine


def _submit(engine, prompts, **terms):
    return [engine.submit(each, 0) for each in new_pool_requests("", [(p, Pool()) for p in prompts], LIMITS, **terms)]


def _prompts_of(step):
    tokens = iter(array("i", step.token_ids))
    return [[next(tokens) for _ in range(length)] for length in array("i", step.query_lens)]


def _answer(engine, step, ranks=1, vector=None):
    """As an encoder's ranks do, each for its share."""
    entries = list(zip(step.pooling, _prompts_of(step), strict=True))
    for rank in range(ranks):
        result = pb.StepResponse(epoch=step.epoch, step=step.step)
        for entry, prompt in entries:
            total = _add(entry.second_segment_start, prompt[entry.first_position :], entry.first_position)
            result.pooled.append((vector or _packed(total)) if entry.sequence % ranks == rank else b"")
        engine.on_result(rank, result)


def _play_encoder(rng, seen):
    ranks, max_seqs, slots = rng.choice((1, 2, 3)), rng.choice((1, 3, 16)), Slots(2)
    engine, open_sequences, cancelled, sent = _serving(True, ranks, 64, max_seqs), [], set(), []
    engine.set_weights(SETS, "new")
    engine.adapters.open_epoch(2, [[]])
    calls, epoch = 12, 1
    while calls or engine.sequences:
        if calls and rng.random() < 0.3:
            calls, lengths = calls - 1, rng.choices((1, 5, 20, 64), k=rng.choice((1, 8)))
            inputs = [(rng.choices(range(9), k=n), Pool(rng.randrange(n), rng.randrange(n))) for n in lengths]
            terms = rng.choice("ab"), rng.choice([*SETS]), rng.choice([None, None, *ADAPTERS])
            open_sequences += [engine.submit(each, 0) for each in new_pool_requests("", inputs, LIMITS, *terms)]
        elif engine.sequences and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(engine.sequences))
            engine.cancel(victim)
        elif sent and epoch < 4 and rng.random() < 0.05:
            engine.blame(engine.fence(), "a fault", 0)
            epoch, ranks, sent = epoch + 1, rng.choice((1, 2, 3)), []
            slots.lose(0)
            engine.open_epoch(pb.Epoch(run_id="run", number=epoch), 64, max_seqs, ranks=ranks)
            engine.adapters.open_epoch(2, [slots.digests])
            seen["faults"] += 1
        sent += iter(engine.next_step, None)
        assert sent or not engine.sequences, "requests are open and no step is due"
        if sent:
            step, chunks = sent.pop(0), engine.in_flight[0].batch.chunks
            assert len(step.token_ids) <= 4 * 64
            assert len(chunks) <= max_seqs
            assert not (step.block_tables or step.sampled or step.pages)
            slots.fill(step)
            for chunk, slot in zip(chunks, array("i", step.adapter_slots) or [-1] * len(chunks), strict=True):
                request = chunk.sequence.request
                assert step.weights == SETS[request.weights_id or "new"]
                assert slots.holds(slot, request.adapter) if request.adapter else slot < 0
            _answer(engine, step, ranks)
    expected = {each: Pooled(_packed(_pooled_alone(each.request))) for each in open_sequences if each not in cancelled}
    assert (dict(engine.outputs), len(engine.outputs)) == (expected, len(expected))


def test_an_encoder_gives_each_input_its_own_vector_once_through_faults_and_resizes():
    seen = Counter()
    for seed in range(20):
        _play_encoder(random.Random(seed), seen)
    assert seen["faults"] >= 20


def test_an_encoder_packs_full_steps_two_at_a_time():
    engine = _serving()
    _submit(engine, [[1] * 4] * 100)
    assert [len(step.pooling) for step in iter(engine.next_step, None)] == [16, 16]


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_call_with_many_inputs_does_not_hold_up_another(tenant):
    engine = _serving()
    _submit(engine, [[1] * 4] * 1000)
    _answer(engine, engine.next_step())
    (longest,) = _submit(engine, [[2] * 64], tenant=tenant)
    for _ in range(2):
        _answer(engine, engine.next_step())
    assert longest.finished


@pytest.mark.parametrize("is_encoder", [True, False])
def test_a_vector_that_is_not_finite_is_computed_again_and_then_refused(is_encoder):
    engine = _serving(is_encoder)
    _submit(engine, [[1, 2]])
    for number in (math.nan, math.inf):
        assert not engine.outputs
        _answer(engine, engine.next_step(), vector=array("f", [1, number]).tobytes())
    assert [type(output) for _, output in engine.outputs] == [NotFiniteError]


@pytest.mark.parametrize("distrust", [Engine.distrust_cache, lambda engine: engine.clear_cache(20)])
def test_sums_are_dropped_with_a_cache_that_may_be_wrong(distrust):
    engine = _serving(is_encoder=False, max_step_tokens=16)
    _submit(engine, [[1] * 40])
    _answer(engine, engine.next_step())
    distrust(engine)
    (entry,) = engine.next_step().pooling
    assert (entry.first_position, entry.sums) == (0, b"")


def test_an_input_that_crashes_an_encoder_is_quarantined_after_probes_that_pool():
    engine, epoch, probes = _serving(), 1, 0
    *innocent, guilty = _submit(engine, [[1, 2], [3], [666]])
    while step := engine.next_step():
        if [666] in _prompts_of(step):
            engine.blame(engine.fence(), "a fault", 0)
            engine.open_epoch(pb.Epoch(run_id="run", number=(epoch := epoch + 1)), 64, 16)
        else:
            probes += engine.probe is not None
            _answer(engine, step)
    ends = {each: type(output) for each, output in engine.outputs}
    assert ends == dict.fromkeys(innocent, Pooled) | {guilty: QuarantinedError}
    assert probes >= 8


@pytest.mark.parametrize(
    ("prompt", "task", "cause"),
    [
        ([], Pool(), "no tokens"),
        ([1] * 65, Pool(), "is 64 tokens, and an input has 65"),
        ([VOCAB_SIZE], Pool(), "A token id"),
        ([1, 2], Pool(2), "first position"),
        ([1, 2], Pool(0, 3), "second text"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(prompt, task, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        new_pool_requests("", [(prompt, task)], LIMITS)
