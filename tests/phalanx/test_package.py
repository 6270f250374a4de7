"""The package as others get it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from google.protobuf import descriptor_pb2

from phalanx.protos import fleet_pb2, inference_pb2, shard_pb2

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("stub", "folder"),
    [(inference_pb2, "phalanx/v1"), (shard_pb2, "phalanx/shard/v1"), (fleet_pb2, "phalanx/fleet/v1")],
)
def test_the_stubs_are_those_of_the_contracts(tmp_path, stub, folder):
    (source,) = Path(ROOT, "protos", folder).glob("*.proto")
    run(sys.executable, "-m", "grpc_tools.protoc", f"-Iphalanx/protos={source.parent}", f"-o{tmp_path / 'set'}", source)
    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in fresh.message_type:
        for holder in (message, *message.nested_type):
            for field in holder.field:
                field.ClearField("json_name")
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(stub.DESCRIPTOR.serialized_pb), "run generate-stubs"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
@pytest.mark.parametrize(("source", "count"), [("wheel", 2), pytest.param("git", 1, marks=pytest.mark.large)])
@pytest.mark.slow
def test_installed_elsewhere_it_serves(deployment, tiny, tmp_path, monkeypatch, source, count):
    # Optimising is most of a build, and every other test runs the optimised kernels.
    compiler = tmp_path / "quick-c++"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "g++")} "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    wanted = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=tmp_path / "clone")
        shutil.rmtree(tmp_path / "clone")
        (wanted,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, wanted)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "phalanx"}
    assert list(site.glob("phalanx/kernels/cuda/*.cu"))

    monkeypatch.chdir(tmp_path)
    deployment.environment["PYTHONPATH"] = str(site)
    server = deployment.serve(tiny, "-tp", count)
    server.wait_serving()
    with server.client() as client:
        assert len(client.generate("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3
    native = {m.path for m in psutil.Process(server.worker(0)).memory_maps() if "kernels/cpu/_native" in m.path}
    assert [Path(path).is_relative_to(site) for path in native] == [True]
