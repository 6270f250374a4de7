"""No cluster runs here. The manifests are checked against the schemas, each other, and the real programs."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from phalanx import cli
from phalanx.bench.deployment import Deployment, Process, Server
from phalanx.cli import serve
from phalanx.cli.scheduler import Remote
from phalanx.cli.shard import ShardFlags
from phalanx.host import logs
from phalanx.host.flags import flag_fields, variable_name
from phalanx.net.addresses import split_address
from phalanx.scheduler.config import Config
from phalanx.shard.service import service
from tests.commands import grpc_health, phalanx, shard_address
from tests.deploy.images import ROOT, last, variables

yaml = pytest.importorskip("yaml")

FOLDER = ROOT / "deploy/kubernetes"
OLDEST_KUBERNETES = "1.30"
PROBES = ("startup", "readiness", "liveness")
SECRET = {"shard-secret": "between-us", "api-key": "for-clients", "hf-token": "for-the-hub"}
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = [
    item
    for name in KUSTOMIZATION["resources"]
    for document in yaml.safe_load_all((FOLDER / name).read_text())
    for item in document.get("items", [document])
]


def of_kind(kind):
    return {item["metadata"]["name"]: item["spec"] for item in OBJECTS if item["kind"] == kind}


class Pod:
    def __init__(self, set_name, ordinal, workload):
        self.name = f"{set_name}-{ordinal}"
        self.ordinal = ordinal
        self.service = workload["serviceName"]
        self.labels = workload["template"]["metadata"]["labels"] | {"apps.kubernetes.io/pod-index": str(ordinal)}
        self.spec = workload["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.target = self.container["image"].removeprefix("phalanx-")
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}

    def launch(self, folder):
        """The arguments and environment that a kubelet would give it, with its secrets' files under `folder`."""
        environment = variables(self.target)
        for variable in self.container["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    value = self.labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]
                case {"secretKeyRef": {"key": key}}:
                    value = SECRET[key]
                case None:
                    value = variable["value"]
            environment[variable["name"]] = value
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            (path := folder / mount["mountPath"][1:]).mkdir(parents=True, exist_ok=True)
            for item in volumes[mount["name"]].get("secret", {}).get("items", []):
                (path / item["path"]).write_text(SECRET[item["key"]])
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in self.container["args"]]
        paths = {name: f"{folder}{value}" for name, value in environment.items() if value.startswith("/")}
        return arguments, environment | paths

    def probes(self, address, folder=None):
        return [self._probe(self.container[f"{kind}Probe"], address, folder) for kind in PROBES]

    def _probe(self, probe, address, folder):
        if "grpc" in probe:
            return grpc_health(address, probe["grpc"].get("service", ""))
        if "tcpSocket" in probe:
            socket.create_connection(split_address(address), timeout=20).close()
            return "SERVING"
        _, *arguments = probe["exec"]["command"]
        result = phalanx(*arguments, f"--address={address}", env=os.environ | self.launch(folder)[1])
        return result.stderr or "NOT_SERVING" if result.returncode else "SERVING"


def port_of(probe):
    if "exec" in probe:
        return split_address(probe["exec"]["command"][-1].removeprefix("--address="))[1]
    return (probe.get("grpc") or probe["tcpSocket"])["port"]


PODS = [Pod(name, index, spec) for name, spec in of_kind("StatefulSet").items() for index in range(spec["replicas"])]
SCHEDULERS = [pod for pod in PODS if pod.target == "scheduler"]
SHARDS = [pod for pod in PODS if pod.target == "cuda"]


def selected(labels):
    return [pod for pod in PODS if labels.items() <= pod.labels.items()]


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Runs a pod's command line up to where it would start serving."""
    seen = {}

    async def serve_shard(listen, _key, _level, drain_timeout_s, identity):
        seen.update(listen=listen, identity=identity)

    monkeypatch.setattr(logs, "configure", lambda _: None)
    monkeypatch.setattr(service, "serve", serve_shard)
    monkeypatch.setattr(serve, "run_scheduler", lambda config, shards: seen.update(config=config, shards=shards) or 0)

    def parse(pod):
        arguments, environment = pod.launch(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["phalanx", *arguments])
            for name, value in (environment | {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}).items():
                patch.setenv(name, value)
            assert cli._run(arguments[0]) == 0
        return SimpleNamespace(**seen)

    return parse


@pytest.mark.skipif(not shutil.which("kubernetes-validate"), reason="needs kubernetes-validate")
def test_the_manifests_fit_the_schemas_and_a_misspelt_key_does_not(tmp_path):
    misspelt = {**OBJECTS[0], "spec": OBJECTS[0]["spec"] | {"replica": 1}}
    (path := tmp_path / "all.yaml").write_text(yaml.safe_dump_all([*OBJECTS, misspelt]))
    result = subprocess.run(
        ["kubernetes-validate", "--strict", "-k", OLDEST_KUBERNETES, path], capture_output=True, text=True
    )
    verdicts = re.findall(r"^(INFO|WARN|ERROR) ", result.stdout, re.MULTILINE)
    assert verdicts == ["INFO"] * len(OBJECTS) + ["ERROR"], result.stdout


@pytest.mark.skipif(not shutil.which("kustomize"), reason="needs kustomize")
def test_kustomize_changes_only_the_images():
    assert {path.name for path in FOLDER.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    built = subprocess.check_output(["kustomize", "build", FOLDER], text=True)
    assert "image: phalanx-" not in built
    for image in KUSTOMIZATION["images"]:
        built = built.replace(f"{image['newName']}:{image['newTag']}", image["name"])
    objects = list(yaml.safe_load_all(built))
    assert len(objects) == len(OBJECTS) and all(item in objects for item in OBJECTS)


def test_each_scheduler_names_its_own_shards_and_has_their_secret(parse):
    names = {f"{pod.name}.{pod.service}:{pod.ports['grpc']}": pod for pod in SHARDS}
    for scheduler in SCHEDULERS:
        parsed = parse(scheduler)
        assert parsed.config.server.api_key == (SECRET["api-key"],)
        for endpoint in parsed.shards:
            shard = names.pop(endpoint.address)
            assert shard.ordinal == scheduler.ordinal
            asyncio.run(endpoint.open())
            assert endpoint.identity and endpoint.identity == parse(shard).identity
    assert not names


@pytest.mark.parametrize("pod", PODS, ids=lambda pod: pod.name)
def test_ports_probes_and_variables_are_those_of_the_program(pod, parse):
    parsed = parse(pod)
    if pod in SCHEDULERS:
        host, ports = (
            parsed.config.server.host,
            {"http": parsed.config.server.port, "grpc": parsed.config.server.grpc_port},
        )
    else:
        host, port = split_address(parsed.listen)
        ports = {"grpc": port}
    assert (host, ports) == ("0.0.0.0", pod.ports)
    assert {port_of(pod.container[f"{kind}Probe"]) for kind in PROBES} == {ports["grpc"]}

    flags = [
        field for config in ((Config, Remote) if pod in SCHEDULERS else [ShardFlags]) for field in flag_fields(config)
    ]
    known = {variable_name(field) + suffix for field in flags for suffix in ("", "_FILE")}
    assert {item["name"] for item in pod.container["env"] if item["name"].startswith("PHALANX_")} <= known
    assert pod.spec["enableServiceLinks"] is False
    assert "{runAsUser}:{runAsGroup}".format(**pod.spec["securityContext"]) == last(pod.target, "USER")


def test_services_lead_to_ports_that_exist():
    services = of_kind("Service")
    for spec in services.values():
        assert (pods := selected(spec["selector"])) in (SCHEDULERS, SHARDS)
        assert all(port["targetPort"] in pod.ports for port in spec["ports"] for pod in pods)
        assert not spec.get("publishNotReadyAddresses")
    for pod in PODS:
        assert services[pod.service]["clusterIP"] == "None" and pod in selected(services[pod.service]["selector"])


def test_shards_outlast_their_schedulers_drain(parse):
    config, grace_s = parse(SCHEDULERS[0]).config.recovery, SCHEDULERS[0].spec["terminationGracePeriodSeconds"]
    assert config.drain_delay_s > 0 and config.drain_delay_s + config.drain_timeout_s < grace_s
    for shard in SHARDS:
        sleep_s = shard.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert grace_s <= sleep_s < shard.spec["terminationGracePeriodSeconds"]


def test_neither_evictions_nor_an_update_nor_one_node_can_stop_every_replica():
    [budget] = of_kind("PodDisruptionBudget").values()
    assert len(SCHEDULERS) > 1
    assert selected(budget["selector"]["matchLabels"]) == PODS and budget["minAvailable"] == len(PODS) - 1
    assert {spec["updateStrategy"]["type"] for spec in of_kind("StatefulSet").values()} == {"OnDelete"}
    for pod in PODS:
        [rule] = pod.spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert selected(rule["labelSelector"]["matchLabels"]) == PODS


def test_only_shards_reach_the_ports_of_nccl():
    [policy] = of_kind("NetworkPolicy").values()
    assert selected(policy["podSelector"]["matchLabels"]) == SHARDS
    allowed = [
        (selected(peer["podSelector"]["matchLabels"]), rule.get("ports"))
        for rule in policy["ingress"]
        for peer in rule["from"]
    ]
    assert allowed == [(SHARDS, None), (SCHEDULERS, [{"port": SHARDS[0].ports["grpc"]}])]


def test_the_probes_follow_real_processes(tiny):
    up, not_ready = ["SERVING"] * 3, ["SERVING", "NOT_SERVING", "SERVING"]
    with Deployment() as deployment:

        def start(kind, pod, *overrides):
            arguments, environment = pod.launch(deployment.folder)
            arguments = [str(tiny) if re.fullmatch(r"\w+/.+", word) else word for word in arguments]
            outside = {name: value for name, value in deployment.environment.items() if name[:8] != "PHALANX_"}
            command = [sys.executable, "-P", "-m", "phalanx", *arguments, *overrides]
            return kind(command, outside | environment, deployment.folder / f"{pod.name}.log")

        shard = start(Process, SHARDS[0], "--listen=127.0.0.1:0")
        address = shard_address(shard)
        # Its worker is still importing torch, and its name must resolve all the same.
        assert SHARDS[0].probes(address, deployment.folder) == up

        shard.popen.send_signal(signal.SIGSTOP)
        local = ("--host=127.0.0.1", "--port=0", "--grpc-port=0", f"--shards={address}", "--device=cpu")
        scheduler = start(Server, SCHEDULERS[0], *local)
        assert SCHEDULERS[0].probes(scheduler.address("grpc")) == not_ready
        shard.popen.send_signal(signal.SIGCONT)
        scheduler.wait_for(lambda: SCHEDULERS[0].probes(scheduler.address("grpc")) == up, "readiness")

        scheduler.popen.terminate()
        scheduler.wait_for(lambda: SCHEDULERS[0].probes(scheduler.address("grpc")) == not_ready, "the drain")
        scheduler.api_key = SECRET["api-key"]
        with scheduler.client() as client:
            assert re.fullmatch("[a-c]{4}", client.generate("Hello", max_tokens=8, regex="[a-c]{4}").text)
        assert SHARDS[0].probes(address, deployment.folder) == up
