"""What only the chart has: its values, its Secret, and its objects for Prometheus and KEDA."""

import base64
import contextlib
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from phalanx import __version__
from phalanx.net.api_keys import key_words
from tests.deploy.manifests import CHART, SECRET, Manifests, helm, needs_helm, render, template

pytestmark = needs_helm

SCALED = (
    *("replica.autoscaling.enabled=true", "gateway.autoscaling.enabled=true"),
    *("monitoring.podMonitors=true", "monitoring.prometheusUrl=http://prometheus:9090"),
    *("networkPolicy.clients[0].podSelector.matchLabels.role=client", "networkPolicy.monitoring=null"),
)


def test_the_chart_passes_lint_and_has_our_version():
    done = helm("lint", "--strict", CHART)
    assert done.returncode == 0, done.stdout
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    assert yaml.safe_load((CHART / "values.yaml").read_text())["image"]["tag"] == __version__


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["replica.shard=4"], "shard"),
        (["replica.count=0"], "count"),
        (["replica.autoscaling.enabled=true"], "needs monitoring.prometheusUrl"),
        ([*SCALED, "replica.autoscaling.min=9"], "min is above its max"),
        ([*SCALED, "replica.spanning.enabled=true"], "needs replicas of one pod"),
    ],
)
def test_bad_values_are_refused(settings, words):
    done = template(*settings)
    assert done.returncode and words in done.stderr


def test_policies_can_name_the_clients_and_never_open_a_port_by_naming_nobody():
    fleet = render(*SCALED)
    for pod in fleet.running("gateway", "serve"):
        assert not fleet.allows(None, pod, 8000) and not fleet.allows(None, pod, 50051)


@contextlib.contextmanager
def cluster_with(secret, folder):
    """As much of an API server as Helm needs to look a Secret up. Yields its kubeconfig."""
    secrets = {"name": "secrets", "singularName": "secret", "kind": "Secret", "namespaced": True, "verbs": ["get"]}
    replies = {
        "/version": {"major": "1", "minor": "30", "gitVersion": "v1.30.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": []},
        "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [secrets]},
        f"/api/v1/namespaces/default/secrets/{secret['metadata']['name']}": secret,
    }

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.partition("?")[0])
            self.send_response(200 if reply else 404)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        config = {
            "clusters": [{"name": "ours", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "ours", "context": {"cluster": "ours"}}],
            "current-context": "ours",
        }
        (path := folder / "kubeconfig").write_text(json.dumps(config))
        try:
            yield path
        finally:
            server.shutdown()


def test_secrets_are_random_and_an_upgrade_keeps_them(tmp_path):
    [secret], [other] = (render(*settings).of_kind("Secret").values() for settings in ((), SCALED))
    data = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    assert data.keys() == SECRET.keys() - {"admin-key", "hf-token", "kv-store-url"}
    assert len({*secret["data"].values(), *other["data"].values()}) == 2 * len(data)
    assert key_words(data["api-key"])[-2:] == ["monitoring:", data["monitoring-key"]]
    assert not render("existingSecret=mine").of_kind("Secret")

    kept = {name: value for name, value in secret["data"].items() if name != "shard-secret"} | {"hf-token": "aGY="}
    # The cluster knows no other kind of object.
    chart = shutil.copytree(CHART, tmp_path / "chart", ignore=shutil.ignore_patterns("templates"))
    shutil.copytree(CHART / "templates", chart / "templates", ignore=shutil.ignore_patterns("*.yaml"))
    shutil.copy(CHART / "templates/secret.yaml", chart / "templates")
    with cluster_with(secret | {"data": kept}, tmp_path) as kubeconfig:
        flags = (
            "--is-upgrade",
            "--dry-run=server",
            "--take-ownership",
            "--disable-openapi-validation",
        )
        done = helm("template", "llm", chart, *flags, kubeconfig=kubeconfig)
    assert done.returncode == 0, done.stderr
    [upgraded] = Manifests(done.stdout).objects
    assert upgraded["data"].pop("shard-secret") and upgraded["data"] == kept


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_scaler_counts_the_load_of_its_own_pods(tmp_path):
    """On series with the labels that the PodMonitors give, beside those of another release."""
    fleet, series = render(*SCALED), []
    for monitor in fleet.of_kind("PodMonitor").values():
        [endpoint], [pod] = monitor["podMetricsEndpoints"], fleet.selected(monitor["selector"])
        assert endpoint["port"] in pod.ports
        is_gateway = pod.command == "gateway"
        assert endpoint["authorization"]["credentials"]["key"] == f"{'monitoring' if is_gateway else 'replica-api'}-key"
        given = {rule["targetLabel"]: rule["replacement"] for rule in endpoint["relabelings"]}
        loads = {"phalanx_requests_open": 100 if is_gateway else 1000}
        loads |= {} if is_gateway else {"vllm:num_requests_running": 10, "vllm:num_requests_waiting": 1}
        for more in ({"pod": "a"}, {"pod": "b"}, {"fleet": "other"}, {"namespace": "other"}):
            labels = ", ".join(f'{name}="{value}"' for name, value in ({"namespace": "default"} | given | more).items())
            series += [{"series": f"{name}{{{labels}}}", "values": str(load)} for name, load in loads.items()]

    checks, totals = [], {"llm-gateway": 200, "llm-replica": 22}
    for scaler in fleet.of_kind("ScaledObject").values():
        name, [trigger] = scaler["scaleTargetRef"]["name"], scaler["triggers"]
        assert "replicas" not in fleet.workloads[name], "An upgrade would undo the scaling."
        checks.append({"expr": trigger["metadata"]["query"], "exp_samples": [{"value": totals.pop(name)}]})
    assert not totals
    cases = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
