"""Triton compiles every candidate of the products, with no GPU and no driver."""

import re
from unittest import mock

import pytest
import torch
from packaging.version import Version

from phalanx.kernels.tuned import TunedOps
from tests.kernels.cuda.compiling import SHARED_MEMORY_KIB, compile_only, main_loop
from tests.kernels.cuda.machine_code import usage
from tests.kernels.cuda.products import CODINGS, forced, offered, pack, random_matrix

triton = pytest.importorskip("triton")
products = pytest.importorskip("phalanx.kernels.cuda.products.ops")

KINDS = [*CODINGS, "rounded fp8", "rounded fp8/128", "router"]
USUAL = [(80, "nvfp4", True), (90, "rounded fp8/128", True), (100, "dense", True)]
SWEEP = [
    *((a, kind, d) for a in (80, 90, 100) for kind in KINDS for d in (False, True) if a > 80 or "rounded" not in kind),
    *((89, kind, True) for kind in ("dense", "fp8", "fp8/128", "nvfp4", "rounded fp8/128", "router")),
    *((75, kind, False) for kind in ("fp8/128", "mxfp4")),
    *((120, kind, True) for kind in ("dense", "rounded fp8")),
]


def compiling_ops(architecture, deterministic, fp8_inputs):
    """The products of CudaOps, with the host's memory and no .cu kernels."""
    ops, dtype = products.CudaProducts.__new__(products.CudaProducts), torch.bfloat16
    dtype = dtype if architecture >= 80 else torch.float16
    TunedOps.__init__(ops, torch.device("cpu"), dtype, dtype, ())
    ops._context, ops._architecture, ops._multiprocessors = mock.Mock(), architecture, 132
    ops.deterministic, ops.fp8_inputs = deterministic, fp8_inputs
    return ops


def assert_sound(kernel, architecture, kind):
    ttgir, cubin, is_old = kernel.asm["ttgir"], kernel.asm["cubin"], Version(triton.__version__) < Version("3.9")
    assert usage(cubin)["STACK"] == 0, "it spills registers"
    assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
    if "product" not in kernel.name or architecture < 80:
        return
    loop = " ".join(main_loop(cubin))
    assert "mma" in kernel.asm["ptx"] and ("cp.async" if kind == "fp8/32" else "cp.async.cg") in kernel.asm["ptx"]
    assert ("e4m3.e4m3" in kernel.asm["ptx"] or "f8f6f4" in kernel.asm["ptx"]) == ("f8E4M3FN" in ttgir)
    # The patterns of triton_bugs.py.
    assert kind != "router" or not re.search("wgmma|tcgen05", kernel.asm["ptx"])
    if "wgmma." in kernel.asm["ptx"]:
        assert not is_old or kernel.metadata.num_warps == 4
        ptxas = Version(triton.backends.nvidia.compiler.get_ptxas(90).version)
        if re.search(r"warp_group_dot .*: tensor<", ttgir) and ptxas < Version("13.3"):
            assert set(re.findall(r"pendings = (\d+)", ttgir)) == {"0"}
    # The tensor cores of sm_100 take no operand from registers.
    if architecture != 100:
        # Some tiles have too few FP4 scales to copy ahead. A cache line of them lasts for many steps.
        allowed = 2 if kind.endswith("fp4") else 0
        assert len(re.findall(r"\b(STS|SHFL|I2F)", loop)) <= allowed, "a thread should widen its own codes, by masks"
        assert len(re.findall(r"\bLDG\b", loop)) <= allowed, "no step should wait for a load"


@pytest.mark.parametrize(
    ("architecture", "kind", "deterministic"),
    [pytest.param(*case, marks=pytest.mark.slow if case in USUAL else pytest.mark.large) for case in SWEEP],
)
def test_every_candidate_compiles_once_and_fits(monkeypatch, architecture, kind, deterministic):
    compiled = compile_only(monkeypatch, architecture)
    ops = compiling_ops(architecture, deterministic, "rounded" in kind)
    op, faults = ops.float_linear if kind == "router" else ops.linear, []
    for rows, columns in (32, 1024), (48, 2048):
        before = set(compiled)
        matrix = random_matrix(rows, columns, "dense" if kind == "router" else kind.removeprefix("rounded "))
        weight, x = matrix if kind == "router" else pack(ops, matrix), torch.zeros(300, columns, dtype=ops.dtype)
        assert not ops.unbuilt
        for index, candidate in enumerate(offered(ops, op, x, weight)):
            known = set(compiled)
            for tokens in (1, 16, 33, 300):
                forced(ops, candidate, op, x[:tokens], weight)
            assert index or set(compiled) == known, "the default should compile as its weight is packed"
    assert set(compiled) == before, "another shape should share the code"
    for kernel in compiled.values():
        try:
            assert_sound(kernel, architecture, kind)
        except AssertionError as error:
            faults.append(f"{kernel.name} {list(kernel.src.constants.values())[-5:]}: {str(error)[:70]}")
    assert compiled and not faults, "\n".join(faults)
