import json
import os
from dataclasses import replace

from phalanx.scheduler.config import Config
from phalanx.scheduler.telemetry import crash_report
from phalanx.scheduler.telemetry.crash_report import CrashReports
from tests.simulation.model import make_request
from tests.simulation.world import World


def write(folder, n=1, **flags):
    world = World(**flags).serve()
    request = make_request("large", range(1, 200), stop_token_ids=range(500, 540), stop=["secret"], max_tokens=50)
    for index in range(n):
        world.submit(replace(request, seed=index))
    world.run_for(0.05).hosts[0].inject("kill")
    reports = CrashReports(Config.of("fake", crash_dir=str(folder)), "run")
    path = reports.write(world.run_until(lambda: world.reports).reports[0], [], str)
    reports.wait(60)
    return path


def test_what_a_call_shares_is_reported_once_and_cut_short(tmp_path):
    report = json.loads(write(tmp_path, n=8, crash_report_prompts=True).read_text())
    first, *rest = (chunk for step in report["steps_in_flight"] for chunk in step["batch"])
    assert (len(first["sampling"]["stop_token_ids"]), first["sampling"]["stop_token_count"]) == (32, 40)
    assert (first["prompt_token_ids"], first["sampling"]["stop"]) == (list(range(1, 200)), ["secret"])
    assert len({chunk["sampling"]["seed"] for chunk in rest}) >= 4
    assert {(c["sampling"]["stop_token_ids"], c["sampling"]["max_tokens"], "prompt" in c) for c in rest} == {
        (None, 50, False)
    }
    assert "secret" not in write(tmp_path).read_text()


def test_the_oldest_reports_and_abandoned_drafts_make_room_and_nothing_else_does(tmp_path, monkeypatch):
    monkeypatch.setattr(crash_report, "_MAX_FOLDER_BYTES", 250_000)
    old = [f"crash-2020010{day}T000000Z-run-1.json" for day in range(1, 5)]
    others = ["notes.json", ".crash-in-progress.json.partial"]
    for name in [*old, *others, ".crash-abandoned.json.partial"]:
        (tmp_path / name).write_bytes(bytes(100_000))
    os.utime(tmp_path / ".crash-abandoned.json.partial", (0, 0))
    new = write(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*old[2:], *others, new.name}
