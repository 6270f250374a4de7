"""Adapters in slots and two sets of weights, under the batcher's random trials and in chosen cases."""

import itertools
import random
from array import array
from collections import defaultdict

import pytest

from phalanx.errors import InvalidRequestError, QuarantinedError
from phalanx.formats.peft import Adapter, AdapterModule
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler import request as requests
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.engine.weights import adapter_cache, adapter_fill
from phalanx.scheduler.engine.weights.adapter_cache import AdapterCache
from phalanx.scheduler.image import Image, Piece, PlacedImage
from phalanx.scheduler.request import Illustrated, Limits, new_request
from phalanx.scheduler.sampling import Sampling
from tests.scheduler.engine import test_batcher
from tests.scheduler.engine.test_batcher import run_trials
from tests.scheduler.engine.test_runs import _RunningTrial
from tests.scheduler.engine.test_states import HybridTrial
from tests.simulation.model import EOS_TOKEN_IDS, VOCAB_SIZE, PagedModel, random_request, response
from tests.simulation.runs import Running
from tests.simulation.states import shorten_intervals

LIMITS = Limits(4096, VOCAB_SIZE, EOS_TOKEN_IDS)
SETS = {"old": 3, "new": 4}


def make_adapter(name, modules=2, size=4):
    draw = random.Random(name).randbytes
    made = (
        AdapterModule(f"m{n}", 2, 0.5, size, size, "float32", draw(8 * size), draw(8 * size)) for n in range(modules)
    )
    return Adapter(name, f"digest of {name}", tuple(made))


ADAPTERS = [make_adapter(name, modules) for name, modules in zip("abcd", (1, 1, 2, 3), strict=True)]


class Slots:
    """A rank's slots, which know only what steps have told them."""

    def __init__(self, count):
        self.digests, self._matrices = [""] * count, [None] * count

    def fill(self, step):
        for part in step.adapter_parts:
            if part.is_first:
                self._matrices[part.slot] = defaultdict(bytes)
            matrices = self._matrices[part.slot]
            assert matrices is not None, "a fill went on in a slot that was lost"
            for rows in part.rows:
                matrices[rows.module, rows.is_b] += rows.data
            self.digests[part.slot] = part.digest

    def holds(self, slot, adapter):
        wanted = {(each.name, is_b): (each.a, each.b)[is_b] for each in adapter.modules for is_b in (False, True)}
        return self.digests[slot] == adapter.digest and self._matrices[slot] == wanted

    def lose(self, slot):
        self.digests[slot], self._matrices[slot] = "", None


class TaggingModel(PagedModel):
    """Its cache entries depend on the step's set and on each sequence's adapter, as on RoPE's length in its base."""

    slots = None

    def step(self, step, masks=None):
        tagged, count = pb.StepRequest(), len(step.query_lens) // 4
        tagged.CopyFrom(step)
        digests = [self.slots.digests[n] if n >= 0 else "" for n in array("i", step.adapter_slots) or [-1] * count]
        tagged.rope_lens = array("i", [hash((step.weights, digest)) >> 33 for digest in digests]).tobytes()
        return super().step(tagged, masks)


class Varied:
    """Mixed into a trial. A fault loses some slots, and for a while the ranks may lack the new set."""

    def _open_epoch(self):
        engine, rng = self._engine, self._rng
        if not self._epochs:
            self._slots = Slots(rng.choice((1, 2, 3)))
        for slot in range(len(self._slots.digests)):
            if rng.random() < 0.3:
                self._slots.lose(slot)
        self._loaded = SETS if rng.random() < 0.7 else {"old": 3}
        engine.set_weights(self._loaded, "old")
        super()._open_epoch()
        engine.adapters.open_epoch(len(self._slots.digests), [self._slots.digests])
        self._model.slots, self._last_set = self._slots, None

    def _send(self):
        engine = self._engine
        if self._loaded is not SETS and (self._rng.random() < 0.02 or "old" not in engine.weights_in_use()):
            self.seen["waits for weights"] += bool(engine.batcher.unloaded)
            self._loaded = SETS
            engine.set_weights(SETS, "new")
        super()._send()
        if self._loaded is not SETS and not self._sent:
            self._loaded = SETS
            engine.set_weights(SETS, "new")
            super()._send()
        assert engine.queued == len(engine.batcher.waiting) + len(engine.batcher.too_long)

    def _answer(self):
        step, sent = self._sent[0], self._engine.in_flight[0]
        self._slots.fill(step)
        assert step.weights in self._loaded.values(), "a step names a set that the ranks lack"
        for chunk, slot in zip(sent.batch, array("i", step.adapter_slots) or itertools.repeat(-1), strict=False):
            request = chunk.sequence.request
            assert step.weights == SETS.get(request.weights_id, step.weights), "a step has the wrong set"
            assert self._slots.holds(slot, request.adapter) if request.adapter else slot < 0, "the wrong adapter"
        self.seen["turns"] += bool(sent.batch) and self._last_set not in (None, step.weights)
        self.seen["parts beside tokens"] += bool(sent.batch and step.adapter_parts)
        self.seen["runs with adapters"] += bool(step.run.steps and step.adapter_slots)
        self.seen["parked"] += bool(self._engine.adapters.parked_count)
        self._last_set = step.weights
        super()._answer()

    def _take_outputs(self):
        # The oldest request may wait for a slot until younger ones have ended.
        if outputs := super()._take_outputs():
            self._idle_steps = 0
        return outputs


class VariedTrial(Varied, _RunningTrial):
    new_model = type("Model", (Running, TaggingModel), {})


class VariedHybridTrial(Varied, HybridTrial):
    new_model = TaggingModel


def _varied_request(rng, name, max_model_len, max_tokens, grammars, tenant):
    usual = random_request(rng, name, max_model_len, max_tokens // 2, grammars and rng.random() < 0.3, tenant)
    weights_id = "old" if name + rng.randrange(4) > 5 else "new"
    limits, adapter = Limits(max_model_len, VOCAB_SIZE, EOS_TOKEN_IDS), rng.choice([None, *ADAPTERS])
    return new_request(str(name), usual.prompt, usual.sampling, limits, None, tenant, weights_id, adapter)


@pytest.fixture
def varied_trials(monkeypatch):
    shorten_intervals(monkeypatch.setattr)
    monkeypatch.setattr(test_batcher, "random_request", _varied_request)
    monkeypatch.setattr(adapter_cache, "STEP_BYTES", 3 * adapter_fill._LEAST_BYTES)
    monkeypatch.setattr(adapter_fill, "_PIECE_BYTES", 24)


@pytest.mark.slow
@pytest.mark.usefixtures("varied_trials")
@pytest.mark.parametrize(
    ("trial", "seeds"),
    [(VariedTrial, 40), (VariedHybridTrial, 20), pytest.param(VariedTrial, 600, marks=pytest.mark.large)],
)
def test_each_request_runs_on_its_own_weights_and_adapter_through_faults(trial, seeds):
    seen = run_trials(trial, seeds)
    for name in ("turns", "parts beside tokens", "parked", "waits for weights", "preemptions", "prefix hits"):
        assert seen[name] >= 3, name
    assert seen["runs with adapters"] or trial is VariedHybridTrial


def _ignore_weights(sampling, limits, tenant, weights_id, adapter, share=requests._share):
    return share(sampling, limits, tenant, "", adapter)


def _ignore_adapter(sampling, limits, tenant, weights_id, adapter, share=requests._share):
    return share(sampling, limits, tenant, weights_id, None)


def _trust_every_slot(self, slots, held, open_epoch=AdapterCache.open_epoch):
    open_epoch(self, slots, [])


@pytest.mark.slow
@pytest.mark.usefixtures("varied_trials")
@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (requests, "_share", _ignore_weights, "stale or garbage"),
        (requests, "_share", _ignore_adapter, "stale or garbage"),
        (AdapterCache, "open_epoch", _trust_every_slot, "wrong adapter"),
    ],
)
def test_the_trials_catch_a_planted_bug(owner, name, planted, symptom, monkeypatch):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match=symptom):
        run_trials(VariedTrial, 40)


class Server:
    """An engine whose rank always samples token 5."""

    def __init__(self, slots=1, max_seqs=16):
        self.engine, self.ended, self._slots, self._max_seqs = Engine(Config.of("fake")), [], slots, max_seqs
        self.engine.refusal = ""
        self.engine.clear_cache(1000)
        self._epochs = itertools.count(1)
        self.open_epoch()

    def open_epoch(self, held=((),)):
        self.engine.open_epoch(pb.Epoch(run_id="run", number=next(self._epochs)), 256, self._max_seqs)
        self.engine.adapters.open_epoch(self._slots, held)

    def submit(self, adapter=None, weights_id="", max_tokens=4, prompt=(1, 2, 3)):
        name, sampling = adapter.name if adapter else weights_id, Sampling(max_tokens=max_tokens, seed=0)
        return self.engine.submit(new_request(name, prompt, sampling, LIMITS, None, "", weights_id, adapter), 0)

    def step(self):
        if step := self.engine.next_step():
            self.engine.on_result(0, response(step, [5] * (len(step.sampled) // 4)))
        self.ended += [each.request.id for each, _ in self.engine.outputs if each.finished]
        self.engine.outputs = []
        return step

    def finish(self):
        return list(iter(self.step, None))


def test_an_adapter_is_refused_by_a_server_with_no_slots():
    with pytest.raises(InvalidRequestError, match="--enable-lora"):
        Server(slots=0).submit(ADAPTERS[0])


def test_a_large_adapter_arrives_in_bounded_parts_while_another_stream_goes_on():
    server, large, slots = Server(), make_adapter("large", modules=3, size=300_000), Slots(1)
    server.submit(max_tokens=30)
    server.submit(large)
    steps = server.finish()
    filling = [step for step in steps if step.adapter_parts]
    assert len(filling) > 2
    assert all(step.sampled and not step.adapter_slots and step.ByteSize() < 6 << 20 for step in filling)
    for step in filling:
        slots.fill(step)
    assert slots.holds(0, large)


def test_the_least_recently_used_adapter_gives_up_its_slot():
    server, (a, b, c, _) = Server(slots=2), ADAPTERS
    sent = []
    for adapter in (a, b, a, c, a, b):
        server.submit(adapter)
        sent += [part.digest for step in server.finish() for part in step.adapter_parts]
    assert sent == [a.digest, b.digest, c.digest, b.digest]
    assert server.engine.adapters.loads == 4


def test_floods_for_two_adapters_do_not_starve_a_third_and_each_turn_is_a_full_batch():
    server, (a, b, c, _) = Server(max_seqs=4), ADAPTERS
    for adapter in [a, b] * 20 + [c]:
        server.submit(adapter)
    for _ in range(40):
        server.submit(a)
        server.submit(b)
        server.step()
    assert server.ended[:9] == [*"aaaabbbbc"]


def test_requests_with_no_adapter_pass_those_that_wait_for_a_slot():
    server = Server()
    server.submit(ADAPTERS[0], max_tokens=50)
    server.submit(ADAPTERS[1])
    server.submit(weights_id="base")
    for _ in range(5):
        server.step()
    assert server.engine.adapter_names() == (["a"], ["b"])
    server.finish()
    assert server.ended == ["base", "a", "b"]


def test_after_a_fault_only_a_slot_that_some_rank_lacks_is_filled_again():
    server, (a, b, _, _) = Server(slots=2), ADAPTERS
    server.engine.clear_cache(1000, mirror_pages=100, block_bytes=1)
    for adapter in (a, b):
        server.submit(adapter)
    for _ in range(3):
        server.step()
    server.engine.fence()
    server.open_epoch([[a.digest, b.digest], [a.digest]])
    assert [part.digest for step in server.finish() for part in step.adapter_parts] == [b.digest]


def test_a_request_whose_adapter_crashes_the_ranks_is_quarantined_and_no_other():
    server = Server()
    engine, innocent, guilty = server.engine, server.submit(max_tokens=100), server.submit(ADAPTERS[0])
    faults, errors = 0, []
    while step := engine.next_step():
        if step.adapter_parts:
            faults += 1
            engine.blame(engine.fence(), "a fault", 0)
            errors += [(each, type(error)) for each, error in engine.outputs if isinstance(error, Exception)]
            server.open_epoch()
        else:
            engine.on_result(0, response(step, [5] * (len(step.sampled) // 4)))
    assert (errors, faults, len(innocent.output)) == ([(guilty, QuarantinedError)], 4, 100)


def test_two_sets_take_turns_and_the_old_is_in_use_until_its_last_step_is_answered():
    server = Server()
    (engine := server.engine).set_weights(SETS, "new")
    old = server.submit(weights_id="old", max_tokens=50)
    server.submit(weights_id="new", max_tokens=50)
    assert [server.step().weights for _ in range(4)] == [3, 4, 3, 4]
    step = engine.next_step()
    engine.cancel(old)
    assert engine.weights_in_use() == {"old", "new"}
    engine.on_result(0, response(step, [5]))
    assert engine.weights_in_use() == {"new"}
    engine.wants_canary = True
    assert (engine.next_step().weights, engine.in_flight[0].weights) == (4, 4)


@pytest.mark.parametrize("is_whole", [False, True])
def test_each_set_encodes_a_picture_with_its_own_tower(is_whole):
    server, encoded_by, piece = Server(), [], Piece(b"key", b"pixels", 2, is_whole)
    picture = Image(b"digest", array("i", [1, 1]), [piece], array("i", [0, 0]), array("i", [0, 1]))
    (engine := server.engine).set_weights(SETS, "new")
    server.submit(weights_id="old", max_tokens=30)
    for weights_id in SETS:
        server.submit(weights_id=weights_id, prompt=Illustrated([1] * 6, (PlacedImage(1, picture),)))
    while step := engine.next_step():
        encoded_by += [step.weights] * (len(step.images.pieces) + len(step.images.begun))
        result = response(step, [5] * (len(step.sampled) // 4))
        result.encoded_pieces.extend(piece.number for piece in step.images.begun)
        engine.on_result(0, result)
    assert (sorted(encoded_by), engine.sequences) == ([3, 4], [])
