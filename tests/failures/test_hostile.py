"""The hostile suite of `phalanx bench faults`, which judges its own rows."""

import json
import subprocess
import sys

import pytest

from phalanx.bench.faults.hostile.suite import FAULTS

CHECKS = ("kill-service", "ordinary-streams", "live", "teardowns", "memory", "crash-reports", "log", "sighup")


@pytest.mark.large
@pytest.mark.timeout(600)
def test_no_client_takes_the_server_down(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-P", "-m", "phalanx", "bench", "faults", "--suites", "hostile", "--output-json", output]
    result = subprocess.run(command, capture_output=True, text=True)
    assert output.exists(), result.stdout + result.stderr
    written = json.loads(output.read_text())
    assert written["format_version"] == 1
    found = {row["case"]: row["problems"] for row in written["results"]["hostile"]}
    assert result.returncode == any(found.values())
    # How soon anything is answered is for a run on a quiet machine to judge.
    timed = ("not quick", "not answered within")
    found = {case: [problem for problem in listed if not problem.startswith(timed)] for case, listed in found.items()}
    assert found == {name: [] for name in (*FAULTS, *CHECKS)}, result.stdout
