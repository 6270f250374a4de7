"""The batcher's random trials, with faults after which some pages of the mirror fail their checksums."""

import random
from array import array
from collections import Counter, defaultdict

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import CacheGroup, CacheGroups
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.shard.mirror.mirror import Mirror
from phalanx.shard.runner.block_tables import Tables
from tests.scheduler.engine.test_batcher import Trial, run_trials
from tests.scheduler.engine.test_states import HybridTrial
from tests.simulation.memory import Copier, Machine
from tests.simulation.model import PagedModel, alone, chunks, make_request, slots_of
from tests.simulation.states import shorten_intervals


class Tainted(tuple):
    """A slot's or a state's contents, if they came from a damaged page or were computed from one."""


class TaintedModel(PagedModel):
    """Whatever depends on a damaged page is tainted too, and a token or a score that does is wrong."""

    own_tables = None

    def step(self, step, masks=None):
        groups, cache, states = len(self._windows), self._cache, self._states
        self.own_tables = self.own_tables or Tables(groups)
        bad = {
            index for index, state in enumerate(array("i", step.state_sources)) if type(states.get(state)) is Tainted
        }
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
    share = 0.25
    """Of the pages that it restores, how many are damaged."""

    def restore(self, blocks, pages, shapes):
        super().restore(blocks, pages, shapes)
        damaged = [block for block in blocks if self._rng.random() < self.share]
        for block in damaged:
            self._seen["damaged pages"] += 1
            for slot in slots_of([block], 0, 16):
                self._cache[slot] = Tainted(self._cache[slot] or ())
        return dict.fromkeys(damaged, 0)

    def restore_states(self, states, pages):
        super().restore_states(states, pages)
        damaged = [page for page in sorted(set(pages)) if self._rng.random() < self.share]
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


@pytest.mark.slow
@pytest.mark.parametrize(("trial", "name"), [(DamagingTrial, "damaged pages"), (DamagingHybridTrial, "damaged states")])
def test_nothing_that_depends_on_a_damaged_page_reaches_a_stream(trial, name, monkeypatch):
    shorten_intervals(monkeypatch.setattr)
    seen = run_trials(trial, 12)
    assert seen[name] >= 5


def test_a_sequence_that_found_tainted_blocks_starts_over_too_and_no_other_stream_does():
    """A window passes the damaged block, so the second sequence never holds it."""
    engine, machine, streams = Engine(Config.of("fake")), Machine(), defaultdict(list)
    engine.refusal, engine.speculator.spare_tokens = "", 0
    engine.batcher.groups = CacheGroups((CacheGroup(5),), 100)
    engine.clear_cache(40, 40, 1)

    def submit(prompt):
        return engine.submit(make_request("", prompt, max_tokens=6), 0)

    def open_epoch(number):
        engine.open_epoch(pb.Epoch(run_id="run", number=number), 100, 4)
        mirror, model = Mirror(), TaintedModel(cache := {}, 0, (5,))
        mirror.use(DamagingCopier(cache, machine, [[0]], 0, random.Random(0), Counter()))

        def run():
            mirror.before(step := engine.next_step())
            result = model.step(step)
            mirror.after(step, model.written)
            mirror.report(result)
            engine.on_result(0, result)

        return mirror._copier, run

    _, run = open_epoch(1)
    other, earlier = submit([7] * 20), submit(prompt := list(range(1, 81)))
    run()
    engine.cancel(earlier)
    engine.fence()
    copier, run = open_epoch(2)
    copier.share = 0
    run()
    copier.share, cache = 1, other.cache
    first, second = submit([*prompt, *range(1, 35)]), submit([*prompt, *range(1, 35)])
    run()
    assert (first.cached_tokens, second.cached_tokens, first.cache, second.cache) == (80, 112, None, None)
    assert other.cache is cache and len(other.output) == 3
    copier.share = 0
    while engine.sequences:
        run()
    for sequence, token in engine.outputs:
        streams[sequence].append(token.token_id)
    assert all(streams[each] == alone(each.request) for each in (other, first, second))
