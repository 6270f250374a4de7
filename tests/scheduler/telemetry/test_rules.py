"""The files in deploy/monitoring, and their runbook."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "deploy/monitoring"
CASES = Path(__file__).with_name("alerts_test.yml")


def promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_config_and_the_rules_are_valid():
    # A full check wants the key's file, which only the container has.
    promtool("check", "config", "--syntax-only", FOLDER / "prometheus.yml")
    promtool("check", "rules", FOLDER / "alerts.yml")
    assert yaml.safe_load((FOLDER / "prometheus.yml").read_text())["rule_files"] == ["alerts.yml"]


def test_each_alert_fires_when_it_should():
    promtool("test", "rules", CASES)


def test_each_query_of_the_dashboard_is_valid(tmp_path):
    panels = json.loads((FOLDER / "grafana/dashboards/phalanx.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")


def test_each_alert_has_a_runbook_entry_and_a_case():
    (group,) = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    names = [rule["alert"] for rule in group["rules"]]
    runbook = (ROOT / "docs/monitoring.md").read_text().partition("## Runbook")[2]
    assert re.findall(r"^### (\w+)\n\n\w", runbook, re.MULTILINE) == names
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == set(names)
    for rule in group["rules"]:
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"
