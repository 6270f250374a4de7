"""Silent faults and held weights in the log, crash reports, metrics, /status and `phalanx status`."""

import json

import pytest
from structlog.testing import capture_logs

from phalanx.cli.status import _render
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.runtime.snapshots import read_group, read_load
from phalanx.scheduler.telemetry import metrics, status
from phalanx.scheduler.telemetry.counters import SILENT_CAUSES, Counters
from phalanx.scheduler.telemetry.crash_report import CrashReports
from phalanx.scheduler.telemetry.group_log import GroupLog
from phalanx.scheduler.telemetry.snapshot import Snapshot
from tests.simulation.world import World

NOTES = {
    Cause.SLOW: notes.Slow(message="Rank 1 is slow", rank=1, ratio=6),
    Cause.DAMAGED_MIRROR: notes.MirrorDamaged(message="The mirror is damaged", rank=1, pages=2),
}


def snapshot_of(world, now=0, timed_notes=()):
    return Snapshot(True, read_group(world.lifecycle, now), read_load(world.engine), timed_notes)


@pytest.mark.parametrize("cause", SILENT_CAUSES)
def test_each_cause_is_logged_counted_and_reported(cause, tmp_path):
    counters, reports = Counters(), CrashReports(Config.of("fake", crash_dir=str(tmp_path)), "run")
    group_log, world = GroupLog(reports, counters), World().serve()
    with capture_logs() as lines:
        if cause in NOTES:
            group_log.note(NOTES[cause])
        else:
            details = {"epoch": 1, "guilty_request": None, "shards": [{"phase": "ready"}] * 2, "steps_in_flight": []}
            group_log.report(events.Report(Fault(cause, 1, "damage"), "recovering", details), str)
    reports.wait(60)
    assert [(line["cause"], line["rank"]) for line in lines] == [(cause, 1)]
    written = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert [(each["format_version"], each["fault"]["cause"]) for each in written] == [(1, cause)] * (cause not in NOTES)
    text = metrics.render(world.config, snapshot_of(world), counters).decode()
    for each in SILENT_CAUSES:
        assert f'phalanx_silent_faults_total{{cause="{each}",model_name="fake"}} {float(each == cause)}' in text


def test_a_slow_rank_the_weights_and_the_canary_are_shown():
    world = World().serve()
    first, second = (member.beat.worker for member in world.lifecycle.roster.members)
    first.weights_origin, second.weights_origin = pb.WEIGHTS_ORIGIN_HELD, pb.WEIGHTS_ORIGIN_FILES
    second.unheld_reason = "an old driver"
    world.lifecycle.canary_passed_at = 3
    snapshot = snapshot_of(world, 10, [("noon", note) for note in NOTES.values()])
    snapshot.group.shards[1]["slow"] = True

    described = status.describe(world.config, snapshot)
    assert [(each["weights"], each["weights_held"]) for each in described["shards"]] == [
        ("held", True),
        ("files", False),
    ]
    printed = _render(json.loads(json.dumps(described)))
    assert "ready, weights from held memory\n" in printed
    assert "ready, slow, weights from the files, not held (an old driver)\n" in printed
    assert "the last canary passed 7 s ago" in printed and "Last slow rank: 1, at noon, 6.0 times" in printed
    assert "found by rank 1 at noon; pages not used: 2" in printed
    text = metrics.render(world.config, snapshot, Counters()).decode()
    for rank in (0, 1):
        assert f'phalanx_rank_slow{{model_name="fake",rank="{rank}"}} {float(rank)}' in text
        assert f'phalanx_rank_weights_held{{model_name="fake",rank="{rank}"}} {1.0 - rank}' in text


def test_weights_that_were_not_meant_to_be_held_say_so():
    world = World(hold_weights=False).serve()
    world.lifecycle.roster.members[0].beat.worker.weights_origin = pb.WEIGHTS_ORIGIN_FILES
    assert "--no-hold-weights" in snapshot_of(world).group.shards[0]["unheld_reason"]
