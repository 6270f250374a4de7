"""No engine builds the images here. Their steps run in virtual environments, and their commands run from those."""

import json
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from phalanx.bench.deployment import Deployment, Server
from tests.deploy.images import DOCKERFILE, ROOT, Build, health_check, last, steps, variables

TARGETS = ("scheduler", "cpu", "cuda")


def asked_for(target):
    wanted = target in os.environ.get("PHALANX_TEST_IMAGES", "").split(",")
    skip = pytest.mark.skipif(not wanted, reason=f"installs every dependency; set PHALANX_TEST_IMAGES={target}")
    return pytest.param(target, marks=[skip, pytest.mark.timeout(1800)])


def installed(environment):
    listing = subprocess.check_output(["pip", "list", "--format=json"], env=environment)
    return {package["name"].lower().replace("_", "-") for package in json.loads(listing)}


def start(build, target, deployment, *arguments):
    """The image's entry point, less tini, with the image's variables under the test's ports and folders."""
    init, separator, *program = json.loads(last(target, "ENTRYPOINT"))
    assert (init, separator) == ("tini", "--")
    ours = {name: value for name, value in deployment.environment.items() if "PHALANX_" in name}
    folders = {name: f"{deployment.folder}{value}" for name, value in variables(target).items() if value[0] == "/"}
    environment = build.environment(target) | variables(target) | folders | ours | {"PHALANX_HOST": "127.0.0.1"}
    return Server([*program, *map(str, arguments)], environment, deployment.folder / f"{arguments[0]}.log")


def check_serving(server, build, target):
    server.wait_serving(timeout_s=200)
    with server.client() as client:
        reply = client.generate("Hello", max_tokens=8, temperature=0, regex="[a-c]{4}")
    assert re.fullmatch("[a-c]{4}", reply.text)
    probing = build.environment(target) | {"PHALANX_ADDRESS": server.address("grpc")}
    assert subprocess.run(health_check(target), env=probing).returncode == 0
    server.popen.terminate()
    assert server.wait() == 0
    assert not server.complaints()


@pytest.mark.skipif(not shutil.which("hadolint"), reason="needs hadolint")
def test_hadolint_finds_nothing():
    result = subprocess.run(["hadolint", DOCKERFILE], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("target", TARGETS)
def test_an_image_runs_unprivileged_and_owns_the_folders_that_it_writes(target):
    assert last(target, "USER") == "10001:10001"
    owned = re.search(r"install -d -o 10001 -g 10001 ([/\w ]+)", " ".join(text for _, text in steps(target)))[1].split()
    for name in ("HF_HOME", "PHALANX_KERNEL_CACHE", "TRITON_CACHE_DIR", "PHALANX_CRASH_DIR"):
        assert "/" + variables(target)[name].split("/")[1] in owned


@pytest.mark.parametrize("target", TARGETS)
def test_a_change_of_source_installs_no_dependency_again(target):
    texts = [text for name, text in steps(target) if name in ("COPY", "RUN")]
    last_install = max(index for index, text in enumerate(texts) if re.search(r"pip install .*-r ", text))
    copies = [text for name, text in steps(target) if name == "COPY" and text in texts[:last_install]]
    assert {text.split()[0] for text in copies} == {"--from=requirements"}


def test_the_context_has_what_is_copied_and_no_more():
    everything, *rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    copies = [text for stage in ("requirements", "wheel") for name, text in steps(stage) if name == "COPY"]
    assert everything == "*"
    assert {rule[1:] for rule in rules if rule[0] == "!"} == {path for text in copies for path in text.split()[:-1]}


def test_each_image_has_the_dependencies_of_pyproject_less_what_it_has_no_use_for(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = Build(tmp_path, {}).stage("requirements")
    scheduler, cpu, cuda, torch = (
        set(map(Requirement, (lists / f"{name}.txt").read_text().splitlines())) for name in (*TARGETS, "torch")
    )
    assert cuda == set(map(Requirement, project["dependencies"] + project["optional-dependencies"]["all"]))
    assert {wanted.name for wanted in cuda - cpu} == {"cuda-bindings", "triton"}
    [allowed] = cpu - scheduler
    # Or the second install would replace the CPU wheel with PyPI's.
    [[pin]] = [wanted.specifier for wanted in torch]
    assert allowed.name == "torch" and pin.operator == "==" and pin.version in allowed.specifier


@pytest.mark.parametrize("target", [asked_for("scheduler")])
def test_the_scheduler_image_serves_without_torch(target, tmp_path, tiny, shards):
    build = Build(tmp_path, {})
    build.stage(target)
    assert not {"torch", "triton", "cuda-bindings"} & installed(build.environment(target))
    with Deployment() as deployment:
        command = [*json.loads(last(target, "CMD")), tiny, "--shards", *shards.addresses(1), "--device", "cpu"]
        check_serving(start(build, target, deployment, *command), build, target)


@pytest.mark.parametrize("target", [asked_for("cpu"), asked_for("cuda")])
def test_a_shard_image_runs_a_shard_and_a_whole_server(target, tmp_path, tiny):
    index = os.environ.get("TORCH_CPU_INDEX")
    build = Build(tmp_path, {"TORCH_CPU_INDEX": index} if index else {})
    build.stage(target)
    packages = installed(build.environment(target))
    for part in ("triton", "cuda-bindings", "nvidia-nccl", "nvidia-cuda-nvrtc"):
        assert any(name.startswith(part) for name in packages) == (target == "cuda"), part
    subprocess.run(["pip", "check"], env=build.environment(target), check=True)
    with Deployment() as deployment:
        # A shard that lacks the native kernels complains.
        check_serving(start(build, target, deployment, "serve", tiny, "--device", "cpu"), build, target)

        address = variables(target)["PHALANX_LISTEN"].replace("0.0.0.0", "127.0.0.1")
        shard = start(build, target, deployment, *json.loads(last(target, "CMD")), "--listen", address)
        # The check tries the port of `serve` first; this one is closed.
        probing = build.environment(target) | {"PHALANX_ADDRESS": "127.0.0.1:0"}
        shard.wait_for(lambda: subprocess.run(health_check(target), env=probing).returncode == 0, "its health check")
        shard.popen.terminate()
        assert shard.wait() == 0
        assert subprocess.run(health_check(target), env=probing).returncode == 1
