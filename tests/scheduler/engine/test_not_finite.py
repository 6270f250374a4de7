"""The batcher's random trials, with a model that has NaN in the embeddings of some tokens."""

import math
from array import array

import pytest

from phalanx.errors import NotFiniteError
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.engine import batcher, engine, sequence
from phalanx.shard.runner.block_tables import Tables
from tests.scheduler.engine.test_batcher import Trial, run_trials
from tests.simulation.model import VOCAB_SIZE, PagedModel, alone, chunks, make_request, slots_of

BAD_TOKENS = frozenset({3, *range(7, VOCAB_SIZE, 50)})


class Spoiled(tuple):
    """A slot that holds NaN."""


class DamagedModel(PagedModel):
    """As bad as attention can be: a NaN anywhere in a context spoils every row of the chunk, earlier ones included."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._own_tables = Tables()

    def step(self, step, masks=None):
        result, spoiled_sequences, spoiled_rows = super().step(step, masks), [], []
        for (start, stop, table), context in zip(chunks(step, self._own_tables), self.contexts, strict=True):
            slots = slots_of(table, 0, stop)
            is_spoiled = not BAD_TOKENS.isdisjoint(context) or any(type(self._cache[s]) is Spoiled for s in slots)
            if is_spoiled:
                self._cache.update({slot: Spoiled(self._cache[slot]) for slot in slots[start:]})
            spoiled_sequences.append(is_spoiled)
            spoiled_rows += [is_spoiled] * (stop - start)
        for sample, index in enumerate(array("i", step.sampled)):
            if spoiled_sequences[index]:
                result.token_ids[sample] = -1
        for score, row in zip(result.scores, array("i", step.scored_rows), strict=True):
            if spoiled_rows[row]:
                score.logprob = math.nan
        return result


class DamagedTrial(Trial):
    new_model, all_windows = DamagedModel, [(0,)]

    def __init__(self, seed):
        super().__init__(seed)
        self._failed = set()
        # The second finds the first one's blocks in the prefix cache before anyone knows that they are spoiled.
        for tail in (3, 2) if self._num_blocks > 1 else ():
            request = make_request(tail, [1] * BLOCK_SIZE + [tail], seed=seed, prompt_logprobs=(None, 0)[seed % 7 == 0])
            self._streams[self._engine.submit(request, 0)] = []

    def _expected(self, sequence):
        """Its tokens end with the first bad one, since the logits after that are NaN."""
        whole, prompt = alone(sequence.request), sequence.request.prompt
        count = next((n for n in range(len(whole)) if not BAD_TOKENS.isdisjoint([*prompt, *whole[:n]])), len(whole))
        if sequence not in self._cancelled:
            assert (sequence in self._failed) == (count < len(whole)), "the wrong request failed"
            self.seen["innocents computed again"] += sequence.shares_nothing and count == len(whole)
            self.seen["failures after some tokens"] += 0 < count < len(whole)
        assert not any(math.isnan(score.logprob) for score in sequence.scores)
        return whole[:count]

    def _take_outputs(self):
        tokens = []
        for each, output in super()._take_outputs():
            assert each not in self._failed, "a request had output after its error"
            if isinstance(output, NotFiniteError):
                self._failed.add(each)
                self._idle_steps = 0
                keys = map(each.prefix_keys.key, range(each.length // BLOCK_SIZE))
                cached = [self._engine.batcher.pool.find(key + b"\0") for key in keys]
                assert set(cached) <= {None}, "a failed request left blocks in the prefix cache"
            else:
                tokens.append((each, output))
        return tokens


def test_only_requests_with_a_bad_token_fail_and_the_rest_get_the_tokens_that_they_would_alone():
    seen = run_trials(DamagedTrial, 100)
    for name in ("innocents computed again", "failures after some tokens", "wrong guesses", "late masks", "restores"):
        assert seen[name] >= 10, name


@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (batcher.Batcher, "evict_prefix", lambda *_: None, "left blocks"),
        (engine.Step, "stale", property(lambda self: set(), lambda *_: None), "wrong request|wrong tokens"),
        (sequence.Sequence, "shares_nothing", property(lambda self: False, lambda *_: None), "starves"),
    ],
)
def test_the_trials_catch_a_planted_bug(owner, name, planted, symptom, monkeypatch):
    monkeypatch.setattr(owner, name, planted, raising=False)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(50):
            DamagedTrial(seed).run()
