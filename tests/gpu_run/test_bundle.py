"""scripts/gpu-bundle, with the real wheels."""

import email
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]

# What the machine must have of what Phalanx and the wheels need.
ON_THE_MACHINE = {
    *("annotated-doc", "anyio", "click", "grpcio", "h11", "huggingface-hub", "jinja2", "numpy", "prometheus-client"),
    *("protobuf", "psutil", "safetensors", "tokenizers", "torch", "tqdm", "transformers"),
    *("aiohttp", "pillow", "pyyaml", "regex", "xxhash"),
}


def make(folder, **environment):
    command = [sys.executable, ROOT / "scripts/gpu-bundle", folder]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def files(folder):
    return {path.relative_to(folder): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    result = make(folder := tmp_path_factory.mktemp("bundle"))
    assert result.returncode == 0, result.stderr
    return folder


def test_it_is_small_and_whole_without_links(bundle):
    assert sum(files(bundle).values()) < 40 << 20
    assert not [path for path in bundle.rglob("*") if path.is_symlink() or path.name.startswith(".")]
    assert os.access(bundle / "run", os.X_OK)
    for folder in ("kernels", "protos", "scheduler", "shard"):
        wanted = {path for path in files(ROOT / folder) if path.suffix != ".pyc"}
        assert wanted <= files(bundle / "source/phalanx" / folder).keys()


def test_the_benchmark_starts_from_its_source(bundle):
    code = "import runpy, sys; runpy.run_path('gpu.py'); print(sys.modules['phalanx'].__file__)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    found = subprocess.check_output(
        [sys.executable, "-B", "-c", code], cwd=bundle / "source/benchmarks", env=environment
    )
    assert Path(found.decode().strip()) == bundle / "source/phalanx/__init__.py"


def test_its_wheels_and_the_machine_meet_every_requirement(bundle):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    versions = {}
    for wheel in bundle.glob("wheels/*"):
        with zipfile.ZipFile(wheel) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
            metadata = email.message_from_bytes(archive.read(name))
        versions[canonicalize_name(metadata["Name"])] = metadata["Version"]
        needs += metadata.get_all("Requires-Dist", [])
    for need in map(Requirement, needs):
        applies = not need.marker or need.marker.evaluate({"extra": "", "python_version": "3.12"})
        if applies and (name := canonicalize_name(need.name)) not in ON_THE_MACHINE:
            assert name in versions and versions[name] in need.specifier, f"{need}: see scripts/gpu_run/wheels.txt"


def test_a_bundle_is_replaced_whole_or_not_at_all_and_its_results_stay(bundle, tmp_path):
    nowhere = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    offline = nowhere | {"PIP_FIND_LINKS": str(bundle / "wheels")}
    folder = tmp_path / "new"
    assert make(folder, **offline).returncode == 0
    for name in ("stage1-report.txt", "source/stale.py"):
        (folder / name).write_text("text")
    before = files(folder)
    failed = make(folder, **nowhere)
    assert (failed.returncode, files(folder)) == (1, before)
    assert "pip could not fetch the wheels" in failed.stderr
    assert make(folder, **offline).returncode == 0
    assert before.keys() - files(folder).keys() == {Path("source/stale.py")}


@pytest.mark.parametrize(("name", "message"), [(".", "neither empty nor a bundle"), ("run", "is not a folder")])
def test_what_is_not_a_bundle_is_left_alone(tmp_path, name, message):
    (tmp_path / "run").write_text("mine")
    result = make(tmp_path / name)
    assert (result.returncode, message in result.stderr) == (1, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run", "mine")]


def test_it_is_not_written_into_the_source():
    result = make(ROOT / "shard/bundle")
    assert "inside the source" in result.stderr
    assert not (ROOT / "shard/bundle").exists()
