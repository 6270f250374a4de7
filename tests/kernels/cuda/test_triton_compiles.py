"""Triton compiles what attention and the invariant product launch, for each architecture, with no GPU and no driver."""

import functools
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.cases import make_layout, random_tables
from tests.kernels.cuda.compare import copy_to, reference
from tests.kernels.cuda.machine_code import usage

triton = pytest.importorskip("triton")
attention = pytest.importorskip("phalanx.kernels.cuda.attention")
linear = pytest.importorskip("phalanx.kernels.cuda.linear")

SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.fixture
def compiled(monkeypatch, architecture):
    """Every kernel that Triton's own dispatch has picked, by its hash. None of them is launched."""
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernels = {}

    def compile_only(run, *arguments, warmup, **options):
        kernel = run(*arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    for function in (attention.kernels.prefill, attention.kernels.decode, attention.kernels.merge, linear.product):
        monkeypatch.setattr(function, "device_caches", defaultdict(function.create_binder))
        monkeypatch.setattr(function, "run", functools.partial(compile_only, function.run))
    return kernels


def step(architecture, dtype, head_size, spans, window=0, offset=0, deterministic=False):
    """Attention over the heads of Llama-3-8B, and products with a short weight and a tall one."""
    tables, num_blocks = random_tables([stop for _, stop in spans])
    layout = copy_to("cpu", make_layout(spans, tables), offset)
    qkv = torch.empty(len(layout.slots), (32 + 2 * 8) * head_size, dtype=dtype)
    ops = reference(dtype)
    cache = ops.new_cache(num_blocks, 8, head_size)
    attention.paged_attention(qkv, cache, layout, 0.1, window, architecture, 132, deterministic)
    for rows in (16, 16384):
        linear.invariant_linear(qkv.new_empty(len(qkv), 16), ops.pack(torch.zeros(rows, 16)), architecture)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_size"),
    [
        (75, torch.float16, 128),
        (80, torch.bfloat16, 80),
        (86, torch.float16, 128),
        (86, torch.float32, 128),
        (89, torch.bfloat16, 256),
        (90, torch.bfloat16, 128),
        (120, torch.bfloat16, 96),
    ],
    ids=str,
)
def test_the_kernels_fit_the_gpu(compiled, architecture, dtype, head_size):
    step(architecture, dtype, head_size, [(0, 5)])
    assert {kernel.name for kernel in compiled.values()} == {"prefill", "decode", "merge", "product"}
    for kernel in compiled.values():
        name, ptx, resources = kernel.name, kernel.asm["ptx"], usage(kernel.asm["cubin"])
        assert resources["STACK"] == 0, f"{name} spills registers"
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
        if architecture < 80 or name == "merge":
            continue
        # On tensor cores, float32 would be cut to TF32.
        assert ("mma." in ptx) == (dtype != torch.float32)
        if dtype == torch.float32:
            continue
        assert ("wgmma." in ptx) == (architecture == 90 and name != "decode")
        assert "cp.async.cg" in ptx, f"{name} should copy 16 bytes at a time"
        # The last 16 columns of a head of 80 are too few to give each thread that much.
        assert "cp.async.ca" not in ptx or (name, head_size) == ("prefill", 80)
        if head_size <= 128:
            buffers = re.findall(r"local_alloc .*memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
            assert min(map(int, buffers)) >= 2, f"{name} should copy its next tiles while it multiplies"
        if name == "decode" or architecture == 90:
            # A multiprocessor has 1 KiB more than a program may use, and takes 1 KiB for each program.
            assert 2 * (kernel.metadata.shared + 1024) <= (SHARED_MEMORY_KIB[architecture] + 1) * 1024
            assert 2 * resources["REG"] * 32 * kernel.metadata.num_warps <= 2**16


@pytest.mark.parametrize("architecture", [86])
@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_compiles_after_the_first_prefill(compiled, architecture, deterministic):
    run = functools.partial(step, architecture, torch.float16, 128, deterministic=deterministic)
    run([(0, 5)])
    first = set(compiled)
    for offset, sequences in enumerate([1, 2, 10, 16, 200]):
        for window in (0, 1, 16, 17, 2**40):
            run([(40, 41)] * sequences, window, offset)
            run([(0, 2)] * sequences, window, offset)
    assert set(compiled) == first
    assert len(first) == (3 if deterministic else 5)
