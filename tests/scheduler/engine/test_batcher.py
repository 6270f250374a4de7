"""The batcher and its pool under random load, driven through the engine with two steps in flight."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import CacheGroup, CacheGroups
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine import batcher, engine, sequence, step_encoder
from phalanx.scheduler.engine.cache import prefix_keys, sequence_cache
from phalanx.scheduler.engine.cache.prefix_keys import block_key
from phalanx.scheduler.engine.engine import Engine
from phalanx.shard.mirror.mirror import Mirror
from phalanx.shard.runner.block_tables import Tables
from tests.simulation.memory import Copier, Machine
from tests.simulation.model import WINDOWS, Oracle, PagedModel, alone, chunks, random_request, scores_alone, set_masks
from tests.simulation.states import States


class Trial:
    new_model, all_windows = PagedModel, WINDOWS
    state_counts = ()
    """The sizes of the pool of recurrent states to choose from, if the model has any."""

    def __init__(self, seed):
        self.seen = Counter()
        self._rng = rng = random.Random(seed)
        self._windows = self.all_windows[seed // 7 % len(self.all_windows)]
        self._num_blocks = rng.choice((1, 3, 5, 8, 12, 40)) * len(self._windows)
        self._max_tokens = rng.choice((1, 2, 7, 16, 33, 200))
        self._max_seqs = rng.choice((1, 2, 3, 16))
        self._engine = Engine(Config.of("fake", enable_prefix_caching=rng.random() < 0.8))
        self._engine.refusal = ""
        self._engine.batcher.groups = groups = CacheGroups(tuple(map(CacheGroup, self._windows)), self._max_tokens)
        self._longest = groups.longest_in(self._num_blocks)
        self._engine.speculator.spare_tokens = (0, 6, 64)[seed % 3]
        self._engine.speculator.new_guesser = lambda each, _: Oracle(rng, alone(each.request), each)
        self._grammars = seed % 2
        self._tenants = ("abc", "aab", *[[""]] * 3)[seed % 5]
        self._pages, self._machine = rng.choice((0, 2, self._num_blocks, 80)), Machine()
        self._num_states = self._state_pages = 0
        if self.state_counts:
            self._num_states, self._state_pages = rng.choice(self.state_counts), rng.choice((1, 3, 40))
        self._epochs = 0
        self._streams = {}
        self._cancelled = set()
        self._open_epoch()

    def run(self):
        rng, engine, arrivals = self._rng, self._engine, 10
        while arrivals or engine.sequences:
            draw = rng.random()
            if arrivals and (draw < 0.2 or not engine.sequences):
                arrivals -= 1
                tenant = self._tenants[arrivals % len(self._tenants)]
                request = random_request(rng, arrivals, self._longest, 30, self._grammars, tenant)
                for index in range(rng.choice((1, 1, 1, 1, 3))):
                    self._streams[engine.submit(replace(request, seed=request.seed + index), 0)] = []
            elif draw > 0.99:
                self._cancel(rng.choice(engine.sequences))
            elif draw > 0.98 and self._epochs < 4:
                # Twice in a row makes suspects, which run alone and out of turn.
                for _ in range(rng.choice((1, 2)) if self._epochs == 1 else 1):
                    engine.blame(engine.fence(), "a fault", 0)
                    self._open_epoch()
                    self._send()
            late = self._compute_masks()
            self._send()
            assert self._sent or late or not engine.sequences, "requests are open and no step is due"
            if self._sent and rng.random() < 0.8:
                self._answer()
            self._check_pool()
        for open_sequence, tokens in self._streams.items():
            expected = self._expected(open_sequence)
            assert tokens == (expected[: len(tokens)] if open_sequence in self._cancelled else expected), "wrong tokens"
            if tokens:
                scores = [score.rank for score in open_sequence.scores]
                assert scores == scores_alone(open_sequence.request), "wrong scores"
            self.seen["prefix hits"] += bool(open_sequence.cached_tokens)
        self.seen["preemptions"] = engine.batcher.preemptions
        guesses = engine.speculator.acceptance
        self.seen.update(
            {"right guesses": sum(guesses.accepted), "wrong guesses": guesses.guessed - sum(guesses.accepted)}
        )
        return self

    def _expected(self, sequence):
        return alone(sequence.request)

    def _take_outputs(self):
        outputs, self._engine.outputs = self._engine.outputs, []
        return outputs

    def _open_epoch(self):
        self._epochs += 1
        epoch, kept_epoch = pb.Epoch(run_id="run", number=self._epochs), self._epochs - 1 if self._pages else 0
        if not kept_epoch:
            size = self._rng.choice((1, 1 << 26))
            self._engine.clear_cache(self._num_blocks, self._pages, size, self._num_states, self._state_pages, 8 * size)
        self._engine.open_epoch(epoch, self._max_tokens, self._max_seqs)
        self._cache, self._mirror, states = {}, Mirror(), States(self._num_states) if self._num_states else None
        if self._pages:
            lag, skips = self._rng.choice(((0, 0), (2, 0.1)))
            self._mirror.use(Copier(self._cache, self._machine, [[0]], 0, self._rng, self.seen, lag, skips, states))
        self._model, self._sent, self._idle_steps = self.new_model(self._cache, 0, self._windows, states), deque(), 0
        self._masks, self._tables = {}, Tables(len(self._windows))

    def _compute_masks(self):
        """Returns whether some are left for later."""
        unknown = [each for each in self._engine.sequences if each.request.sampling.constraint and not each.mask]
        for each in unknown:
            if self._rng.random() < 0.6:
                set_masks(each, self._rng.choice((1, 64)))
                each.slow_grammar = self._rng.random() < 0.2
        return not all(each.mask for each in unknown)

    def _send_masks(self, give_up=False):
        if message := self._engine.next_masks(give_up):
            assert message.step == self._sent[-1].step, "a step has overtaken the masks of the last"
            self._masks[message.step] = message.masks
            self.seen["late masks"] += bool(self._engine.in_flight[0].void)

    def _cancel(self, victim):
        self.seen["cancels in flight"] += bool(victim.pending)
        self._cancelled.add(victim)
        self._engine.cancel(victim)
        self._check_pool()

    def _send(self):
        self._send_masks()
        while step := self._engine.next_step():
            self._sent.append(step)
            self.seen["steps sent ahead"] += len(self._sent) == 2
            self.seen["steps alone"] += self._engine._quarantine.next_suspect(self._engine.batcher.can_hold) is not None
            self._check_step(list(chunks(step, self._tables, len(self._windows))))

    def _answer(self):
        oldest = min(self._engine.sequences, key=lambda each: each.priority, default=None)
        self._send_masks(give_up=True)
        step = self._sent.popleft()
        self._mirror.before(step)
        result = self._model.step(step, self._masks.pop(step.step) if step.awaits_masks else None)
        self._mirror.after(step, self._model.written)
        self._mirror.report(result)
        self._engine.on_result(0, result)
        self._idle_steps += not self._engine.probe
        for each, token in self._take_outputs():
            assert each not in self._cancelled
            assert (token.logprobs is None) == (each.request.sampling.logprobs is None)
            assert token.logprobs is None or token.logprobs.logprob == -token.token_id
            self._streams[each].append(token.token_id)
            if each is oldest or each.finished:
                self._idle_steps = 0
        # Time to prefill the longest context, after each of the others that may be ahead of it as a suspect.
        assert self._idle_steps < 4 * (100 // self._max_tokens + 10), "the oldest request starves"

    def _check_step(self, batch):
        assert len(batch) <= self._max_seqs
        assert all(stop > start for start, stop, _ in batch)
        assert sum(stop - start for start, stop, _ in batch) <= self._max_tokens
        groups = len(self._windows)
        written = [table[start // BLOCK_SIZE * groups :] for start, _, table in batch]
        assert sum(map(len, written)) == len(set().union(*written)), "a block has two writers"
        read = [
            [
                block
                for group, window in enumerate(self._windows)
                for block in table[group::groups][max(start - window + 1, 0) // BLOCK_SIZE if window else 0 :]
            ]
            for start, _, table in batch
        ]
        # A block may be filled and shared in one step, by a later sequence that only reads it.
        holders = Counter(block for each in self._engine.batcher.running for block in each.cache.blocks())
        for blocks in read:
            holders.subtract(blocks)
        assert min(holders.values(), default=0) >= 0, "a step reads a block that is freed or shared by mistake"
        for own, blocks in zip(written, read, strict=True):
            assert not any(holders[block] for block in own), "a shared block is written"
            holders.update(blocks)

    def _check_pool(self):
        pool = self._engine.batcher.pool
        held = {block for each in self._engine.batcher.running for block in each.cache.blocks()}
        assert pool.free == self._num_blocks - len(held), "a block has leaked"
        assert all(map(pool.is_held, held))
        for tenant in self._engine.batcher.tenants.values():
            assert tenant.blocks == len({block for each in tenant.running for block in each.cache.blocks()}), "leaked"
        self.seen["blocks freed by windows"] += any(
            len(each.cache.blocks()) * BLOCK_SIZE < each.cache.room * len(self._windows)
            for each in self._engine.batcher.running
        )
        assert not any(each.cache for each in self._engine.batcher.waiting)


def run_trials(trial, seeds):
    seen = Counter()
    for seed in range(seeds):
        try:
            seen += trial(seed).run().seen
        except Exception as error:
            error.add_note(f"In trial {seed}")
            raise
    return seen


@pytest.mark.slow
def test_each_request_gets_the_tokens_that_it_would_alone():
    seen = run_trials(Trial, 400)
    for name in (
        "preemptions",
        "right guesses",
        "wrong guesses",
        "prefix hits",
        "cancels in flight",
        "steps sent ahead",
        "steps alone",
        "late masks",
        "restores",
        "blocks freed by windows",
    ):
        assert seen[name] >= 50, name


@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (prefix_keys, "block_key", lambda previous, tokens: block_key(b"", tokens), "stale or garbage|shared block"),
        (step_encoder._Sent, "sample", property(lambda self: 0, lambda self, index: None), "wrong tokens"),
        (engine.Step, "masked", property(lambda self: {}, lambda self, counts: None), "wrong tokens"),
        (step_encoder._Extras, "guess", lambda *_: None, "wrong tokens"),
        (batcher.BlockPool, "release", lambda self, blocks: None, "leaked|no step is due"),
        (
            CacheGroup,
            "first_needed",
            lambda self, at: max(at - self.window + 9, 0) // 16 * bool(self.window),
            "stale|shared",
        ),
        (sequence.Sequence, "settled", property(lambda self: self.scheduled), "stale|wrong tokens|no step is due"),
        (sequence_cache._Table, "key_suffix", property(lambda self: b"", lambda *_: None), "stale|shared|leaked"),
        (sequence.Sequence, "unscored", property(lambda self: range(0)), "wrong scores"),
        (engine.Step, "void", property(lambda self: set(), lambda self, late: None), "wrong tokens|no step is due"),
    ],
)
def test_the_trials_catch_a_planted_bug(owner, name, planted, symptom, monkeypatch):
    monkeypatch.setattr(owner, name, planted, raising=False)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(100):
            Trial(seed).run()
