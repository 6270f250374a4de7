"""The schedules of the mirror, resizing and the KV store, with runs. Their steps are otherwise too slow for any."""

from collections import Counter

import pytest

from phalanx.scheduler.engine.runs import timing
from tests.simulation.checks import check
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.resize_schedules import ResizeSchedule
from tests.simulation.states import shorten_intervals
from tests.simulation.test_store_schedules import _play as play_fleets


@pytest.mark.parametrize("times", [pytest.param(1, marks=pytest.mark.slow), pytest.param(6, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    ("kind", "has_states", "seeds"),
    [(MirrorSchedule, False, 24), (MirrorSchedule, True, 20), (ResizeSchedule, False, 12)],
)
def test_every_schedule_keeps_the_rules_with_runs(kind, has_states, seeds, times, monkeypatch):
    monkeypatch.setattr(timing, "_RUN_ON_CPU_S", 0.3)
    shorten_intervals(monkeypatch.setattr)
    seen = Counter()
    # A world with an odd seed takes runs of up to eight steps.
    for seed in range(1, 2 * seeds * times, 2):
        world = (schedule := kind(seed)).world
        try:
            check((schedule.with_states() if has_states else schedule).play())
        except Exception as error:
            error.add_note(f"In schedule {seed}, after {world.cluster.injuries}")
            raise
        seen["runs"] += sum(batch.steps > 1 for batch in world.cluster.batches.values())
        seen["lost"] += sum(step["steps"] > 1 for report in world.reports for step in report.details["steps_in_flight"])
    assert seen["runs"] > 20 and (seen["lost"] or kind is ResizeSchedule)


@pytest.mark.slow
def test_the_kv_store_gets_only_sound_blocks_from_runs(monkeypatch):
    monkeypatch.setattr(timing, "_RUN_ON_CPU_S", 0.3)
    shorten_intervals(monkeypatch.setattr)
    assert play_fleets(range(1, 9, 2))["fetched blocks"]
