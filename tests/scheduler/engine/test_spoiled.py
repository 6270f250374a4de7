"""The batcher's random trials, with faults after which some pages of the mirror fail their checksums."""

from array import array
from collections import Counter

import pytest

from phalanx.scheduler.engine.cache import spoiled
from phalanx.shard.runner.block_tables import Tables
from tests.scheduler.engine.test_batcher import Trial
from tests.scheduler.engine.test_states import HybridTrial
from tests.simulation.memory import Copier
from tests.simulation.model import PagedModel, chunks, slots_of
from tests.simulation.states import shorten_intervals


class Tainted(tuple):
    """A slot's or a state's contents, if they came from a damaged page or were computed from one."""


class TaintedModel(PagedModel):
    """Whatever depends on a damaged page is tainted too, and a token or a score that does is wrong."""

    own_tables = None

    def step(self, step, masks=None):
        groups, cache, states = len(self._windows), self._cache, self._states
        self.own_tables = self.own_tables or Tables(groups)
        bad = {index for index, state in enumerate(array("i", step.state_sources)) if type(states.get(state)) is Tainted}
        result, rows, stores = super().step(step, masks), [], array("i", step.state_stores)
        for index, (start, stop, table) in enumerate(chunks(step, self.own_tables, groups)):
            rows += [index] * (stop - start)
            for group, window in enumerate(self._windows):
                read = slots_of(table[group::groups], max(start - window + 1, 0) if window else 0, start)
                bad |= {index for slot in read if type(cache[slot]) is Tainted}
            for group in range(groups) if index in bad else ():
                cache.update({slot: Tainted(cache[slot]) for slot in slots_of(table[group::groups], start, stop)})
        for row, state in zip(stores[::2], stores[1::2], strict=True):
            states[state] = Tainted(states[state]) if rows[row] in bad else states[state]
        for sample, index in enumerate(array("i", step.sampled)):
            result.token_ids[sample] += index in bad
        for score, row in zip(result.scores, array("i", step.scored_rows), strict=True):
            score.rank += rows[row] in bad
        return result


class DamagingCopier(Copier):
    def restore(self, blocks, pages, shapes):
        super().restore(blocks, pages, shapes)
        damaged = [block for block in blocks if self._rng.random() < 0.2]
        for block in damaged:
            self._seen["damaged pages"] += 1
            for slot in slots_of([block], 0, 16):
                self._cache[slot] = Tainted(self._cache[slot] or ())
        return dict.fromkeys(damaged, 0)

    def restore_states(self, states, pages):
        super().restore_states(states, pages)
        damaged = [page for page in sorted(set(pages)) if self._rng.random() < 0.3]
        self._seen["damaged states"] += len(damaged)
        for state, page in zip(states, pages, strict=True):
            self._states[state] = Tainted(self._states[state]) if page in damaged else self._states[state]
        return damaged


class Damaging:
    new_model = TaintedModel

    def _open_epoch(self):
        self._pages = 80
        super()._open_epoch()
        self._mirror._copier.__class__ = DamagingCopier

    def _answer(self):
        super()._answer()
        if self._epochs < 8 and self._rng.random() < 0.1:
            self._engine.fence()
            self._open_epoch()


class DamagingTrial(Damaging, Trial):
    pass


class DamagingHybridTrial(Damaging, HybridTrial):
    pass


@pytest.mark.parametrize(("trial", "name"), [(DamagingTrial, "damaged pages"), (DamagingHybridTrial, "damaged states")])
def test_nothing_that_depends_on_a_damaged_page_reaches_a_stream(trial, name, monkeypatch):
    shorten_intervals(monkeypatch.setattr)
    seen = Counter()
    for seed in range(SEEDS):
        try:
            seen += trial(seed).run().seen
        except Exception as error:
            error.add_note(f"In trial {seed}")
            raise
    assert seen[name] >= 20


@pytest.mark.parametrize("name", ["evict_prefix", "_key"])
def test_the_trials_catch_a_planted_bug(name, monkeypatch):
    monkeypatch.setattr(spoiled, name, lambda *_: None)
    with pytest.raises(AssertionError):
        for seed in range(SEEDS):
            DamagingTrial(seed).run()
SEEDS = 400
