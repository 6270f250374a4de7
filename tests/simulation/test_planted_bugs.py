"""The simulation must catch each of these, and for the right reason."""

import pytest

from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.engine import quarantine
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.engine import Engine, Step
from phalanx.scheduler.group import faults, lifecycle, teardown
from phalanx.scheduler.group.events import SetReady
from phalanx.scheduler.group.faults import Fault
from phalanx.scheduler.group.restarts import Restarts
from tests.simulation.checks import check
from tests.simulation.schedules import Schedule


def _commit_on_rank_0_alone(patch):
    on_result = Engine.on_result

    def planted(self, rank, result):
        for each in range(self._ranks if rank == 0 else 0):
            on_result(self, each, result)

    patch(Engine, "on_result", planted)


def _ignore_the_epoch_of_a_result(patch):
    on_result = Engine.on_result

    def planted(self, rank, result):
        result.epoch.CopyFrom(self._epoch or result.epoch)
        on_result(self, rank, result)

    patch(Engine, "on_result", planted)


def _keep_the_prefix_cache_without_a_mirror(patch):
    reset = Batcher.reset
    patch(Batcher, "reset", lambda self, pool, _: reset(self, self.pool if self.pool.size else pool))


def _blame_the_rank_that_lost_its_peer(patch):
    patch(teardown, "SYMPTOMS", frozenset())


def _stay_ready_after_the_fence(patch):
    fence = lifecycle.Lifecycle._fence
    patch(lifecycle.Lifecycle, "_fence", lambda *args: (action for action in fence(*args) if action != SetReady(False)))


def _wait_for_ever_for_a_rank_to_confirm(patch):
    collect = teardown.Teardown._collect

    def planted(self, now, hurry):
        self._deadline = now + 1
        return collect(self, now, hurry)

    patch(teardown.Teardown, "_collect", planted)


def _convict_without_isolating(patch):
    patch(quarantine, "STRIKES_TO_ISOLATE", 100)


def _count_a_guilty_request_against_the_budget(patch):
    failed = Restarts.failed
    patch(Restarts, "failed", lambda self, suspected, convicted: failed(self, False, convicted))


def _clear_strikes_at_the_first_token(patch):
    patch(quarantine, "TOKENS_TO_CLEAR", 1)


def _blame_requests_for_outside_kills(patch):
    patch(Fault, "request_may_cause", property(lambda fault: fault.cause in faults._REQUEST_MAY_CAUSE))


def _count_a_sample_that_had_no_mask(patch):
    patch(Step, "void", property(lambda self: set(), lambda self, late: None), raising=False)


def _never_back_off(patch):
    patch(Restarts, "backoff_s", 0)


def _take_a_pause_for_a_freeze(patch):
    patch(RecoveryConfig, "silence_limit_s", 0.5)


def _notice_a_freeze_late(patch):
    patch(RecoveryConfig, "silence_limit_s", 2.4)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_commit_on_rank_0_alone, "wrong tokens|garbage"),
        (_ignore_the_epoch_of_a_result, "wrong tokens|garbage"),
        (_keep_the_prefix_cache_without_a_mirror, "stale or garbage"),
        (_blame_the_rank_that_lost_its_peer, "was blamed on|not quarantined"),
        (_stay_ready_after_the_fence, "was ready"),
        (_wait_for_ever_for_a_rank_to_confirm, "no end in sight"),
        (_convict_without_isolating, "an innocent request|gave up|not quarantined"),
        (_count_a_guilty_request_against_the_budget, "not quarantined"),
        (_clear_strikes_at_the_first_token, "not quarantined|gave up"),
        (_blame_requests_for_outside_kills, "an innocent request|probed for no good reason"),
        (_count_a_sample_that_had_no_mask, "wrong tokens|no end in sight"),
        (_never_back_off, "did not back off"),
        (_take_a_pause_for_a_freeze, "had no fault"),
        (_notice_a_freeze_late, "noticed late|was blamed on|had 0 reports"),
    ],
)
def test_the_simulation_catches(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(500):
            check(Schedule(seed).play())
