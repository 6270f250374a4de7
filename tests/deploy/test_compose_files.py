"""What compose makes of each file."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.deploy.compose_stack import DEPLOY, PATH, read_compose

pytestmark = pytest.mark.skipif(not shutil.which("docker-compose", path=PATH), reason="needs docker-compose")

FILES = sorted(path.name for path in DEPLOY.glob("compose*.yaml"))


@pytest.mark.parametrize("name", FILES)
def test_all_that_a_file_names_exists_and_its_ports_are_private(name, tmp_path):
    services = read_compose(name, tmp_path, COMPOSE_PROFILES="*")
    assert any("ports" in service for service in services.values())
    for label, service in services.items():
        if build := service.get("build"):
            assert build["context"] == str(tmp_path)
            assert re.search(f" AS {build['target']}$", (tmp_path / build["dockerfile"]).read_text(), re.MULTILINE)
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or (tmp_path / mount["source"]).exists()
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        assert not (label.startswith(("shard", "scheduler", "gateway", "valkey")) and "ports" in service)
        assert service["restart"] == ("no" if label == "secret" else "unless-stopped")
        if "PHALANX_DRAIN_TIMEOUT" in (environment := service.get("environment", {})):
            minutes, seconds = map(int, re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups())
            drain_s = int(environment["PHALANX_DRAIN_DELAY"]) + int(environment["PHALANX_DRAIN_TIMEOUT"])
            assert 60 * minutes + seconds > drain_s


def test_the_gpu_file_is_the_cpu_file_with_what_nccl_needs(tmp_path):
    cpu, gpu = (read_compose(name, tmp_path, COMPOSE_PROFILES="*") for name in ("compose.yaml", "compose.gpu.yaml"))
    assert cpu.keys() == gpu.keys()
    for name in cpu:
        for key in ("command", "healthcheck", "depends_on", "network_mode", "volumes", "profiles"):
            assert gpu[name].get(key) == cpu[name].get(key)
    for replica, gpus in (("a", ["0", "1"]), ("b", ["2", "3"])):
        assert gpu[f"scheduler-{replica}"]["environment"]["PHALANX_DEVICE"] == "cuda"
        assert (gpu[f"shards-{replica}"]["ipc"], gpu[f"shards-{replica}"]["shm_size"]) == ("shareable", str(2**30))
        for shard in (gpu[f"shard-{replica}0"], gpu[f"shard-{replica}1"]):
            assert shard["build"]["target"] == "cuda"
            assert shard["ipc"] == shard["network_mode"] == f"service:shards-{replica}"
            assert shard["environment"]["NCCL_HOSTID"] == f"replica-{replica}"
            assert shard["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == gpus


@pytest.mark.parametrize("name", FILES)
def test_settings_reach_the_schedulers(name, tmp_path):
    (tmp_path / "deploy").mkdir()
    settings = {"PHALANX_MODEL": "some/model", "PHALANX_API_KEY": "key", "PHALANX_MAX_MODEL_LEN": "512"}
    (tmp_path / "deploy/.env").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    services = read_compose(name, tmp_path).values()
    schedulers = [service for service in services if (service.get("command") or [""])[0] in ("scheduler", "serve")]
    assert schedulers
    assert all(settings.items() <= scheduler["environment"].items() for scheduler in schedulers)
    for gateway in (service for service in services if (service.get("command") or [""])[0] == "gateway"):
        assert gateway["environment"]["PHALANX_API_KEY"] == "key"


def test_the_store_can_be_turned_off_and_never_has_the_key_of_its_pages(tmp_path):
    (tmp_path / "deploy").mkdir()
    (tmp_path / "deploy/.env").write_text("PHALANX_KV_STORE_FILE=\n")
    services = read_compose("compose.yaml", tmp_path)
    assert services["scheduler-a"]["environment"]["PHALANX_KV_STORE_FILE"] == ""
    assert [mount["source"] for mount in services["valkey"]["volumes"]] == ["valkey-password"]


@pytest.mark.parametrize(
    ("keys", "chosen"), [("", ""), ("* b", "*"), ("alice: a bob: b", "a"), ("alice: a monitoring: m bob: b", "m")]
)
def test_prometheus_is_given_the_key_that_sees_every_tenant(tmp_path, keys, chosen):
    shell, flags, script, _ = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["prometheus"][
        "entrypoint"
    ]
    script = script.replace("$$", "$").replace("/tmp/api-key", "key").replace("exec prometheus", "true")
    subprocess.run([shell, flags, script], cwd=tmp_path, env=os.environ | {"PHALANX_API_KEY": keys}, check=True)
    assert (tmp_path / "key").read_text() == f"{chosen}\n"
