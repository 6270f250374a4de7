"""NVRTC and the kernel cache, with no GPU and no driver."""

import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from phalanx.kernels.cuda import cache
from phalanx.kernels.cuda.compiler import LAZY_SOURCES, SOURCE_DIR, SOURCES, KernelsUnavailable, build_cubin
from tests.kernels.cuda.machine_code import dump, usage

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
GATE = SOURCE_DIR / "activation.cu"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shared_folder(folder, tmp_path_factory, monkeypatch):
    """For tests that read the same cubins."""
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path_factory.getbasetemp() / "cubins"))


def test_every_source_is_listed():
    assert sorted(SOURCES.values()) == sorted(str(path.relative_to(SOURCE_DIR)) for path in SOURCE_DIR.rglob("*.cu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [75, 90, *(pytest.param(n, marks=pytest.mark.large) for n in (80, 86, 89, 100, 120))]
)
def test_every_kernel_compiles(shared_folder, architecture):
    """The assembler refuses more static shared memory than any of these has, and more registers than 1024 threads."""
    for name, file in SOURCES.items():
        dtypes = [torch.float16, torch.bfloat16, torch.float32]
        # Sampling reads only float32, whatever the model's type. The hybrids' kernels take long, so only one
        # architecture compiles them for every type.
        if name in ("sample", "checksum") or (name in LAZY_SOURCES and architecture != 90):
            dtypes = [torch.float16 if architecture < 80 else torch.bfloat16]
        for dtype in dtypes:
            cubin = build_cubin(SOURCE_DIR / file, dtype, architecture)
            assert cubin.startswith(b"\x7fELF")
            assert f".text.{name}\0".encode() in cubin
            assert usage(cubin)["STACK"] == 0, f"{name} spills registers in {dtype}"


# The first of each pair says whether the kernel moves vectors, and the second whether it reduces.
HABITS = {
    (True, False): "embed rope_store copy_kv silu_gate gelu gelu_gate clamped_gate mix_experts sigmoid_gate"
    " squared_relu rotate store_vectors",
    (True, True): "add_norm add_layer_norm norm_heads sample float_linear select_slots convolve gated_convolve"
    " delta_rule selective_scan round_to_fp8 checksum",
    (False, True): "route route_biased head_squares norm_groups delta_norm",
    (False, False): "scale_choices norm_across",
}


@pytest.mark.parametrize(
    ("name", "vectors", "reduces"), [(name, *habits) for habits, names in HABITS.items() for name in names.split()]
)
def test_loads_are_vectors_and_reductions_are_shuffles(shared_folder, name, vectors, reduces):
    code = dump(build_cubin(SOURCE_DIR / SOURCES[name], torch.bfloat16, 90), "-sass")
    if vectors:
        assert "LDG.E.128" in code
        assert name in ("sample", "float_linear", "select_slots", "round_to_fp8", "checksum") or "STG.E.128" in code
    assert ("SHFL.BFLY" in code) == reduces


def test_a_second_build_comes_from_the_cache(monkeypatch):
    cubin = build_cubin(GATE, torch.float16, 80)
    monkeypatch.delattr(nvrtc, "nvrtcCreateProgram")
    assert build_cubin(GATE, torch.float16, 80) == cubin


def test_whatever_changes_the_code_changes_the_entry(tmp_path, folder, monkeypatch):
    source = shutil.copytree(SOURCE_DIR, tmp_path / "sources") / GATE.name
    build_cubin(source, torch.float16, 80)
    build_cubin(source, torch.float32, 80)
    build_cubin(source, torch.float16, 86)
    for edited in (source, source.with_name("scalar.cuh")):
        edited.write_text(edited.read_text() + "\n")
        build_cubin(source, torch.float16, 80)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    build_cubin(source, torch.float16, 80)
    assert len(list(folder.iterdir())) == 6


@pytest.mark.parametrize("kept_bytes", [0, 10, 1000])
def test_a_damaged_entry_is_replaced(folder, kept_bytes):
    cubin = build_cubin(GATE, torch.float16, 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept_bytes])
    assert build_cubin(GATE, torch.float16, 80) == cubin
    assert entry.read_bytes().endswith(cubin)


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("A file where the folder should be stops root too.")
    assert build_cubin(GATE, torch.float16, 80).startswith(b"\x7fELF")


def test_the_default_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("PHALANX_KERNEL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "phalanx" / "kernels"


def test_a_compile_error_carries_the_log(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text("__global__ void kernel() { misspelt(); }")
    with pytest.raises(KernelsUnavailable, match=r"(?s)broken\.cu.*misspelt"):
        build_cubin(source, torch.float16, 80)


def test_an_architecture_that_nvrtc_does_not_know():
    with pytest.raises(KernelsUnavailable, match="sm_999"):
        build_cubin(GATE, torch.float16, 999)


def test_missing_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(KernelsUnavailable, match="NVRTC could not be loaded"):
        build_cubin(GATE, torch.float16, 80)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("major", "minor", "dtype", "cause"),
    [
        (0, 0, torch.float16, "no CUDA device"),
        (7, 0, torch.float16, "sm_75 or later"),
        (7, 5, torch.bfloat16, "sm_80 or later"),
        (8, 0, torch.float64, "not torch.float64"),
        (8, 0, torch.float16, "driver could not load"),
    ],
)
def test_the_constructor_says_why_it_cannot_run(monkeypatch, major, minor, dtype, cause):
    ops = pytest.importorskip("phalanx.kernels.cuda.base")
    gpu = SimpleNamespace(name="this GPU", major=major, minor=minor, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: major > 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    with pytest.raises(KernelsUnavailable, match=cause):
        ops.CudaBase(torch.device("cuda", 999), dtype)


def test_the_constructor_finds_out_that_triton_cannot_start(monkeypatch):
    ops = pytest.importorskip("phalanx.kernels.cuda.base")
    gpu = SimpleNamespace(name="this GPU", major=8, minor=0, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(ops, "build_cubin", mock.Mock())
    monkeypatch.setattr(ops, "Context", mock.Mock())
    triton_driver = mock.Mock(**{"get_current_target.side_effect": RuntimeError("no cc")})
    monkeypatch.setattr(ops.triton.runtime.driver, "_active", triton_driver)
    with pytest.raises(KernelsUnavailable, match=r"Triton could not start.*no cc"):
        ops.CudaBase(torch.device("cuda", 0), torch.float16)
