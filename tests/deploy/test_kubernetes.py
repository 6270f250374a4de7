"""No cluster runs here. Each layout's manifests are checked against the schemas, each other, and the real programs."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import yaml

from phalanx import cli
from phalanx.bench.deployment import Deployment, Process, Server, reserve_port
from phalanx.cli.scheduler import Remote
from phalanx.cli.shard import ShardFlags
from phalanx.gateway import server as gateway_server
from phalanx.gateway.config import DNS_PREFIX, GatewayConfig
from phalanx.host import logs
from phalanx.host.flags import flag_fields, variable_name
from phalanx.net import event_loop
from phalanx.net.addresses import split_address
from phalanx.scheduler import server as scheduler_server
from phalanx.scheduler.config import Config
from phalanx.shard.service import service
from tests.commands import shard_address
from tests.deploy.images import ROOT, last
from tests.deploy.manifests import KUSTOMIZE, OLDEST_KUBERNETES, PROBES, SECRET, Manifests, needs_helm, render
from tests.valkey import needs_valkey

pytestmark = needs_helm

KUSTOMIZATION = yaml.safe_load((KUSTOMIZE / "kustomization.yaml").read_text())
FLAGS = {"gateway": [GatewayConfig], "serve": [Config], "scheduler": [Config, Remote], "shard": [ShardFlags]}
SCHEDULERS = ("serve", "scheduler")
LAYOUTS = {
    "fleet": (),
    "spanning fleet": ("replica.spanning.enabled=true", "replica.shards=3", "replica.modelsClaim=models"),
    "no gateways": ("gateway.enabled=false", "store.external=true", "replica.device=cpu", "replica.surge=1"),
    "kustomize": None,
}


def manifests_of(layout):
    if layout == "kustomize":
        return Manifests("\n---\n".join((KUSTOMIZE / name).read_text() for name in KUSTOMIZATION["resources"]))
    return render(*LAYOUTS[layout])


@pytest.fixture(scope="module", params=LAYOUTS)
def manifests(request):
    return manifests_of(request.param)


@pytest.fixture(scope="module", params=["spanning fleet", "kustomize"])
def spanning(request):
    return manifests_of(request.param)


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Runs a pod's command line up to where it would start serving."""
    seen = {}

    async def serve_shard(listen, _key, _level, drain_timeout_s, identity):
        seen.update(listen=listen, identity=identity)

    async def serve_gateway(config, *_):
        seen.update(config=config, drain=config.calls)
        return 0

    async def serve_scheduler(config, shards, *_):
        seen.update(config=config, shards=shards, drain=config.recovery)
        return 0

    monkeypatch.setattr(logs, "configure", lambda _: None)
    monkeypatch.setattr(event_loop, "run", asyncio.run)
    monkeypatch.setattr(service, "serve", serve_shard)
    monkeypatch.setattr(gateway_server, "run", serve_gateway)
    monkeypatch.setattr(scheduler_server, "run", serve_scheduler)

    def parse(pod):
        seen.clear()
        arguments, environment = pod.launch(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["phalanx", *arguments])
            for name, value in (environment | {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}).items():
                patch.setenv(name, value)
            assert cli._run(arguments[0]) == 0
        return SimpleNamespace(**seen)

    return parse


def port_of(probe):
    if "exec" in probe:
        return split_address(probe["exec"]["command"][-1].removeprefix("--address="))[1]
    return (probe.get("grpc") or probe["tcpSocket"])["port"]


@pytest.mark.skipif(not shutil.which("kubernetes-validate"), reason="needs kubernetes-validate")
def test_the_manifests_fit_the_schemas_and_a_misspelt_key_does_not(tmp_path):
    objects = [item for layout in LAYOUTS for item in manifests_of(layout).objects]
    misspelt = {**objects[0], "spec": objects[0]["spec"] | {"replica": 1}}
    (path := tmp_path / "all.yaml").write_text(yaml.dump_all([*objects, misspelt], Dumper=yaml.CSafeDumper))
    result = subprocess.run(
        ["kubernetes-validate", "--strict", "-k", OLDEST_KUBERNETES, path], capture_output=True, text=True
    )
    verdicts = re.findall(r"^(INFO|WARN|ERROR) ", result.stdout, re.MULTILINE)
    assert verdicts == ["INFO"] * len(objects) + ["ERROR"], result.stdout


def test_the_plain_manifests_are_what_the_chart_makes(tmp_path):
    subprocess.run([ROOT / "scripts/render-kubernetes", tmp_path], check=True)
    assert {path.name for path in KUSTOMIZE.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    made = Manifests("\n---\n".join(path.read_text() for path in tmp_path.iterdir())).objects
    kept = manifests_of("kustomize").objects
    assert sorted(map(repr, made)) == sorted(map(repr, kept)), "Run scripts/render-kubernetes."


@pytest.mark.skipif(not shutil.which("kustomize"), reason="needs kustomize")
def test_kustomize_changes_only_the_images():
    built = subprocess.check_output(["kustomize", "build", KUSTOMIZE], text=True)
    assert "image: phalanx-" not in built
    for image in KUSTOMIZATION["images"]:
        built = built.replace(f"{image['newName']}:{image['newTag']}", image["name"])
    objects, sources = Manifests(built).objects, manifests_of("kustomize").objects
    assert len(objects) == len(sources) and all(item in objects for item in sources)


def test_ports_probes_variables_and_drains_are_those_of_the_program(manifests, parse):
    for pod in manifests.running(*FLAGS):
        if pod.ordinal:
            continue
        parsed = parse(pod)
        if pod.command == "shard":
            host, port = split_address(parsed.listen)
            ports = {"grpc": port}
        else:
            flags = parsed.config.server
            host, ports = flags.host, {"http": flags.port, "grpc": flags.grpc_port}
            assert parsed.drain.drain_delay_s + parsed.drain.drain_timeout_s < pod.spec["terminationGracePeriodSeconds"]
        assert (host, ports) == ("0.0.0.0", pod.ports)
        assert {port_of(pod.container[f"{kind}Probe"]) for kind in PROBES} == {ports["grpc"]}

        fields = [field for config in FLAGS[pod.command] for field in flag_fields(config)]
        known = {variable_name(field) + suffix for field in fields for suffix in ("", "_FILE")}
        assert {item["name"] for item in pod.container["env"] if item["name"].startswith("PHALANX_")} <= known
        assert pod.spec["enableServiceLinks"] is False
        assert "{runAsUser}:{runAsGroup}".format(**pod.spec["securityContext"]) == last(pod.target, "USER")
        assert (pod.target == "scheduler") == (pod.command in ("gateway", "scheduler"))
        gpus = pod.container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
        is_whole = pod.command == "serve"
        assert gpus == (pod.target == "cuda") * (parsed.config.device.tensor_parallel_size if is_whole else 1)


def test_clients_reach_the_gateways_and_those_reach_the_replicas(manifests, parse):
    gateways, schedulers = manifests.running("gateway"), manifests.running(*SCHEDULERS)
    services = manifests.of_kind("Service")
    [front] = [name for name in services if "-" not in name]
    assert manifests.behind(front) == (gateways or schedulers)
    first = parse(manifests.behind(front)[0])
    assert first.config.server.api_key == (SECRET["api-key"],) and first.drain.drain_delay_s > 0
    admin = f"{front}-admin"
    assert manifests.behind(admin) == manifests.behind(front) and services[admin]["publishNotReadyAddresses"]
    assert {parse(pod).config.server.admin_key for pod in gateways + schedulers} == {SECRET["admin-key"]}
    if gateways:
        [target] = first.config.fleet.targets
        name, port = split_address(target.removeprefix(DNS_PREFIX))
        assert target.startswith(DNS_PREFIX) and manifests.behind(name) == schedulers
        assert services[name]["clusterIP"] == "None" and services[name]["publishNotReadyAddresses"]
        flags = parse(schedulers[0]).config.server
        assert flags.api_key == (first.config.fleet.replica_api_key,) and flags.grpc_port == port


def test_schedulers_have_the_store_and_the_store_lacks_the_key_of_its_pages(parse, tmp_path):
    fleet = manifests_of("fleet")
    [valkey], flags = fleet.running("valkey"), parse(fleet.running("serve")[0]).config.recovery
    url = urlsplit(flags.kv_store)
    assert (fleet.behind(url.hostname), url.port) == ([valkey], valkey.ports["redis"])
    assert list(valkey.launch(tmp_path)[1].values()) == [url.password] and "volumes" not in valkey.spec
    assert flags.kv_store_secret == SECRET["kv-store-secret"]

    external = manifests_of("no gateways")
    assert not external.running("valkey")
    assert parse(external.running("serve")[0]).config.recovery.kv_store == SECRET["kv-store-url"]


def test_services_lead_to_ports_that_exist(manifests):
    services = manifests.of_kind("Service")
    for name, spec in services.items():
        assert len({pod.command for pod in manifests.behind(name)}) == 1
        assert all(port["targetPort"] in pod.ports for port in spec["ports"] for pod in manifests.behind(name))
    for pod in manifests.running("scheduler", "shard"):
        assert services[pod.service]["clusterIP"] == "None" and pod in manifests.behind(pod.service)
        assert not (pod.command == "shard" and services[pod.service]["publishNotReadyAddresses"])


def test_each_pod_is_reached_only_by_those_that_need_it(manifests):
    """Any port stands for those of NCCL."""
    for pod in manifests.pods:
        for caller in (None, *manifests.pods):
            match caller and caller.command, pod.command:
                case "shard", "shard":
                    wanted = {8000, 50051, 50061, 6379, 12345}
                case "scheduler", "shard":
                    wanted = {50061}
                case "gateway", "serve" | "scheduler":
                    wanted = {50051}
                case "serve" | "scheduler" | "shard", "valkey":
                    wanted = {6379}
                case _ if pod in (manifests.running("gateway") or manifests.running(*SCHEDULERS)):
                    assert manifests.allows(caller, pod, 8000) and manifests.allows(caller, pod, 50051)
                    continue
                case _:
                    wanted = set()
            assert {port for port in (8000, 50051, 50061, 6379, 12345) if manifests.allows(caller, pod, port)} == wanted


def test_neither_evictions_nor_an_update_can_stop_every_gateway_or_replica(manifests):
    spared = []
    for budget in manifests.of_kind("PodDisruptionBudget").values():
        pods = manifests.selected(budget["selector"])
        assert budget.get("maxUnavailable") == 1 or budget["minAvailable"] == len(pods) - 1
        spared.append(pods)
    groups = manifests.running("gateway"), manifests.running("serve", "scheduler", "shard")
    assert sorted(spared, key=lambda pods: pods[0].command != "gateway") == list(filter(None, groups))
    assert all(spec["updateStrategy"]["type"] == "OnDelete" for spec in manifests.of_kind("StatefulSet").values())
    for name, spec in manifests.of_kind("Deployment").items():
        if not name.endswith("store"):
            rule = spec["strategy"]["rollingUpdate"]
            assert rule["maxUnavailable"] + rule["maxSurge"] == 1 < spec["replicas"]


def test_each_scheduler_names_its_own_shards_and_has_their_secret(spanning, parse):
    names = {f"{pod.name}.{pod.service}:{pod.ports['grpc']}": pod for pod in spanning.running("shard")}
    for scheduler in spanning.running("scheduler"):
        endpoints = parse(scheduler).shards
        shards = [names.pop(endpoint.address) for endpoint in endpoints]
        assert {shard.ordinal for shard in shards} == {scheduler.ordinal}
    asyncio.run(endpoints[-1].open())
    assert endpoints[-1].identity and endpoints[-1].identity == parse(shards[-1]).identity
    assert not names


def test_shards_outlast_their_schedulers_drain_and_no_two_share_a_node(spanning):
    grace_s = spanning.running("scheduler")[0].spec["terminationGracePeriodSeconds"]
    for shard in spanning.running("shard"):
        sleep_s = shard.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert grace_s <= sleep_s < shard.spec["terminationGracePeriodSeconds"]
    for pod in (pods := spanning.running("scheduler", "shard")):
        [rule] = pod.spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert spanning.selected(rule["labelSelector"]) == pods


@pytest.mark.slow
@needs_valkey
def test_the_probes_follow_real_processes(tiny, request):
    up, not_ready = ["SERVING"] * 3, ["SERVING", "NOT_SERVING", "SERVING"]
    fleet, store_port = manifests_of("spanning fleet"), str(reserve_port())
    pods = SimpleNamespace(**{pod.command: pod for pod in fleet.pods})
    with Deployment() as deployment:

        def start(kind, pod, *overrides):
            arguments, environment = pod.launch(deployment.folder)
            arguments = [str(tiny) if re.fullmatch(r"\w+/.+", word) else word for word in arguments]
            outside = {name: value for name, value in deployment.environment.items() if name[:8] != "PHALANX_"}
            if url := environment.get("PHALANX_KV_STORE"):
                environment["PHALANX_KV_STORE"] = url.replace("llm-store:6379", f"127.0.0.1:{store_port}")
            command = [*([sys.executable, "-P", "-m", "phalanx"] if pod.target else []), *arguments, *overrides]
            return kind(command, outside | environment, deployment.folder / f"{pod.name}.log")

        def store_is_live(environment):
            probe = [*pods.valkey.container["livenessProbe"]["exec"]["command"], "-p", store_port]
            return not subprocess.run(probe, env=os.environ | environment, capture_output=True).returncode

        valkey = start(Process, pods.valkey, "--bind", "127.0.0.1", "--port", store_port)
        # Valkey writes its title over its environment, by which the deployment finds its processes.
        request.addfinalizer(valkey.popen.wait)
        request.addfinalizer(valkey.popen.kill)
        valkey.wait_for(lambda: store_is_live(pods.valkey.launch(deployment.folder)[1]), "the store's probe")
        assert not store_is_live({"STORE_PASSWORD": "another"})

        shard = start(Process, pods.shard, "--listen=127.0.0.1:0")
        address = shard_address(shard)
        # Its worker is still importing torch, and its name must resolve all the same.
        assert pods.shard.probes(address, deployment.folder) == up

        shard.popen.send_signal(signal.SIGSTOP)
        local = ("--host=127.0.0.1", "--port=0", "--grpc-port=0")
        scheduler = start(Server, pods.scheduler, *local, f"--shards={address}", "--device=cpu")
        gateway = start(Server, pods.gateway, *local, f"--replicas={DNS_PREFIX}{scheduler.address('grpc')}")
        assert pods.scheduler.probes(scheduler.address("grpc")) == not_ready
        assert pods.gateway.probes(gateway.address("grpc")) == not_ready
        shard.popen.send_signal(signal.SIGCONT)
        gateway.wait_for(lambda: pods.gateway.probes(gateway.address("grpc")) == up, "readiness")
        scheduler.wait_for(lambda: pods.scheduler.probes(scheduler.address("grpc")) == up, "readiness")
        gateway.api_key, scheduler.api_key = SECRET["api-key"], SECRET["replica-api-key"]
        scheduler.wait_status(lambda status: status["kv_store"]["is_up"], "the store", 120)

        gateway.popen.terminate()
        gateway.wait_for(lambda: pods.gateway.probes(gateway.address("grpc")) == not_ready, "the drain")
        with gateway.client() as client:
            assert re.fullmatch("[a-c]{4}", client.generate("Hello", max_tokens=8, regex="[a-c]{4}").text)
        assert pods.shard.probes(address, deployment.folder) == up
