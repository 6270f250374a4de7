"""Triton compiles each tile of the product with experts, and the code stays in registers and avoids known bugs."""

import re

import pytest
import torch
from packaging.version import Version

from phalanx.kernels.cuda.products.rounding import Rounded
from tests.kernels.cuda.compare import reference
from tests.kernels.cuda.compiling import SHARED_MEMORY_KIB, compile_only
from tests.kernels.cuda.expert_cases import packed, random_matrix, routing_of
from tests.kernels.cuda.machine_code import usage

pytestmark = pytest.mark.slow
triton = pytest.importorskip("triton")
bank = pytest.importorskip("phalanx.kernels.cuda.experts.bank")
menu = pytest.importorskip("phalanx.kernels.cuda.experts.menu")

BF16, F16 = torch.bfloat16, torch.float16
CODINGS = ["dense", "int4/128", "symmetric/32", "int8/128", "float8/128", "row_float8", "float4", "nvfp4"]
SAMPLE = [(90, "float4", BF16, False), (90, "float8/128", BF16, True)]
SWEEP = [
    *((architecture, coding, BF16, False) for architecture in (80, 90, 100) for coding in CODINGS),
    *((architecture, coding, BF16, True) for architecture in (89, 90, 100) for coding in ("float8/128", "row_float8")),
    (90, "float8/64", BF16, True),
    (75, "int4", F16, False),
    (80, "scattered", F16, False),
    (86, "int8", torch.float32, False),
    (86, "float8/128", F16, False),
    (120, "dense", BF16, False),
]


def unrounded(x, group):
    return Rounded(x.to(torch.float8_e4m3fn), torch.empty(-(-x.shape[1] // group) if group else 1, len(x)))


def make_case(architecture, coding, dtype, fp8_inputs, rows=64, columns=256, count=384):
    (weight,) = packed(reference(dtype), [(random_matrix(rows, columns, coding), torch.zeros(rows))], coding)
    experts = bank.stack([weight] * count, count)
    offered = menu.ExpertMenu(dtype, architecture, 132, False, unrounded if fp8_inputs else None).offer(experts, 2)

    def run(candidate, tokens, inputs_each=1):
        x = torch.zeros(tokens * inputs_each, columns, dtype=dtype)
        candidate.run(x, experts, routing_of(torch.zeros(tokens, 2), count))

    return offered, run


def assert_sound(kernel, architecture, dtype, coding):
    assert usage(kernel.asm["cubin"])["STACK"] == 0, "it spills registers"
    assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
    if kernel.name == "add_splits":
        return
    ptx, ttgir = kernel.asm["ptx"], kernel.asm["ttgir"]
    assert ("mma." in ptx) == (architecture >= 80 and dtype != torch.float32)
    if "mma." in ptx:
        assert "cp.async.cg" in ptx, "the next tiles should be copied 16 bytes at a time"
    if "wgmma." in ptx:
        assert kernel.metadata.num_warps == 4 or Version(triton.__version__) >= Version("3.9")
        is_old = Version(triton.backends.nvidia.compiler.get_ptxas(90).version) < Version("13.3")
        if is_old and re.search(r"warp_group_dot .*: tensor<", ttgir):
            assert set(re.findall(r"pendings = (\d+)", ttgir)) == {"0"}
    if kernel.metadata.num_warps == 2 and coding != "scattered":
        assert "mma.sync" in ptx
        loop = ttgir[ttgir.index("scf.for") : ttgir.rindex("scf.yield")]
        assert "sitofp" not in loop and "uitofp" not in loop
        assert not re.search(r"convert_layout .*x(64|128)xb?f16|local_alloc", loop), (
            "weights should stay in their thread"
        )


@pytest.mark.parametrize(
    ("architecture", "coding", "dtype", "fp8_inputs", "is_whole"),
    [*((*case, False) for case in SAMPLE), *(pytest.param(*case, True, marks=pytest.mark.large) for case in SWEEP)],
    ids=str,
)
def test_the_tiles_fit_the_gpu(monkeypatch, architecture, coding, dtype, fp8_inputs, is_whole):
    compiled = compile_only(monkeypatch, architecture)
    offered, run = make_case(architecture, coding, dtype, fp8_inputs)
    for candidate in offered if is_whole else offered[:1]:
        run(candidate, 1)
    assert len(compiled) >= (4 if len(offered) > 1 else 1)
    for kernel in compiled.values():
        assert_sound(kernel, architecture, dtype, coding)
    # These are the tiles of deterministic mode. Another instruction, or another deal of columns, could change the bits.
    ordinary = [kernel for kernel in compiled.values() if kernel.name != "add_splits" and kernel.metadata.num_warps > 2]
    pattern = r"warp_group_dot |tc_gen5_mma |tt\.dot |kWidth = \d+"
    assert len({frozenset(re.findall(pattern, kernel.asm["ttgir"])) for kernel in ordinary}) == 1


def test_the_defaults_first_call_compiles_all_that_any_step_or_shape_needs(monkeypatch):
    compiled = compile_only(monkeypatch, 90)
    (default, *_), run = make_case(90, "dense", BF16, False, count=4)
    run(default, 1)
    first = set(compiled)
    (other, *_), run_other = make_case(90, "dense", BF16, False, rows=32, columns=2048, count=16)
    for tokens in (1, 2, 8, 16, 33, 1000):
        run(default, tokens, inputs_each=2)
        run_other(other, tokens)
    assert set(compiled) == first and len(first) == 4
