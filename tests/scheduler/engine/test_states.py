"""Recurrent states: the batcher's random trials with a hybrid model, and where states are saved."""

from collections import Counter

import pytest

from phalanx.scheduler.engine.cache.state_pool import SavedState
from tests.scheduler.engine.test_batcher import Trial
from tests.scheduler.engine.test_not_finite import DamagedTrial
from tests.simulation.states import shorten_intervals

_STATE_COUNTS = (2, 3, 4, 7, 12, 40, 40)


class HybridTrial(Trial):
    state_counts = _STATE_COUNTS

    def _check_pool(self):
        super()._check_pool()
        batcher = self._engine.batcher
        held = [state for each in batcher.running for state in each.cache.states._at.values()]
        numbers = {each.state if isinstance(each, SavedState) else each for each in held} - {None}
        assert batcher.states.used == len(numbers), "a state has leaked"
        if not batcher.running:
            kept = [*batcher.states._resident, *batcher.states._by_key.values()]
            assert all(saved.key and not saved.holders for saved in kept), "a saved state has leaked"
            if mirror := batcher.state_mirror:
                assert mirror.used_pages == len({saved for saved in kept if saved.page is not None}), "leaked pages"


class DamagedHybridTrial(DamagedTrial):
    state_counts = _STATE_COUNTS


@pytest.fixture
def short_intervals(monkeypatch):
    shorten_intervals(monkeypatch.setattr)


def _run(trial, seeds):
    seen = Counter()
    for seed in range(seeds):
        try:
            seen += trial(seed).run().seen
        except Exception as error:
            error.add_note(f"In trial {seed}")
            raise
    return seen


@pytest.mark.usefixtures("short_intervals")
def test_each_request_gets_the_tokens_that_it_would_alone_and_no_state_leaks():
    seen = _run(HybridTrial, 300)
    names = ("preemptions", "right guesses", "wrong guesses", "prefix hits", "cancels in flight", "steps sent ahead")
    assert [name for name in (*names, "steps alone", "late masks", "restored states") if seen[name] < 30] == []


@pytest.mark.usefixtures("short_intervals")
def test_only_requests_with_a_bad_token_fail():
    assert _run(DamagedHybridTrial, 60)["innocents computed again"] >= 5
