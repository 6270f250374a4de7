"""What a gateway says of its fleet. tests/deploy/test_compose.py reads the same from real gateways."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from phalanx.cli.status import _render_fleet
from phalanx.gateway.routing import events
from phalanx.gateway.routing.events import ModelVersion, ReplicaState
from phalanx.gateway.telemetry import fleet_log, metrics, status
from phalanx.scheduler.telemetry.counters import Counters
from tests.phalanx.gateway.telemetry.scene import DOWN, PRIVATE_ID, READY, after_a_loss

ROOT = Path(__file__).parents[4]


def scrape(fleet, history):
    return list(text_string_to_metric_families(metrics.render(True, fleet, history, Counters(), {}).decode()))


def values(families, name, **labels):
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return [sample.value for sample in samples if labels.items() <= sample.labels.items()]


def test_a_loss_is_a_few_lines_however_many_streams_move(monkeypatch):
    monkeypatch.setattr(fleet_log, "_BURST_S", 1e9)
    with capture_logs() as lines:
        fleet, history = after_a_loss()
    assert Counter(line["log_level"] for line in lines if line["log_level"] != "debug") == {
        "info": 3,
        "warning": 1,
        "error": 1,
    }
    assert lines[-1]["guilty_request"] == PRIVATE_ID
    described = status.describe("serving", "run", fleet, history, 0)
    *_, lost, moved, resumed, banned = described["timeline"]
    assert (lost["event"], moved["streams"], resumed["pause_s"], banned["count"]) == ("replica_lost", 600, 0.4, 1)
    assert PRIVATE_ID not in json.dumps(described)

    text = _render_fleet(described)
    assert "1 of 2 replicas ready" in text and "600 (lost)" in text and "a:1 is down: it is silent" in text
    assert re.search(r"^b:1 +ready +598 +256 +344 +25% +1 +- +f00d +chat$", text, re.MULTILINE)


def test_a_drain_is_no_loss_and_an_outage_has_a_beginning_and_an_end():
    _, history = after_a_loss()
    history.timeline.clear()
    for before, state in ((READY, ReplicaState.DRAINING), (ReplicaState.DRAINING, DOWN), (DOWN, READY)):
        history.note(events.ReplicaChanged("b:1", before, state, "", 0))
    history.note(events.Dismiss("b:1"))
    kinds = [
        "replica_draining",
        "no_replica",
        "replica_down",
        "replica_ready",
        "serving",
        "replica_removed",
        "no_replica",
    ]
    assert [entry["event"] for entry in history.timeline] == kinds and history.losses == 1


def test_the_metrics_follow_the_fleet_and_name_each_family_once():
    fleet, history = after_a_loss()
    families = scrape(fleet, history)
    assert len({family.name for family in families}) == len(families)
    assert values(families, "phalanx_gateway_replica_up") == [1, 0]
    assert values(families, "phalanx_gateway_moves_total", reason="lost") == [600]
    assert values(families, "phalanx_gateway_pause_seconds_count") == [3]
    assert values(families, "vllm:kv_cache_usage_perc", replica="b:1", model_name="chat") == [0.25]
    assert values(families, "vllm:generation_tokens_total", model_name="chat") == [0]

    first, second = fleet.replicas
    other = replace(second, vitals=second.vitals._replace(version=ModelVersion(("other",), "beef")))
    families = scrape(replace(fleet, replicas=[first, other]), history)
    assert values(families, "vllm:num_requests_waiting", model_name="other") == [0]
    assert not values(families, "vllm:generation_tokens_total", model_name="chat")


def test_all_that_monitoring_names_of_a_gateway_exists():
    ours = {each.name + "_total" * (each.type == "counter") for each in scrape(*after_a_loss())}

    def named(path):
        return set(re.findall(r"\bphalanx_gateway_\w+", (ROOT / path).read_text()))

    assert named("docs/monitoring.md") == {name for name in ours if name.startswith("phalanx_gateway_")}
    for path in ("alerts.yml", "grafana/dashboards/phalanx.json"):
        assert set() < named(f"deploy/monitoring/{path}") <= ours
