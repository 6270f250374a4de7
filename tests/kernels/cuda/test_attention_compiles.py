"""Triton compiles what `paged_attention` launches, for each architecture, with no GPU and no driver."""

import functools
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.cases import make_layout, random_tables
from tests.kernels.cuda.compare import copy_to, reference

triton = pytest.importorskip("triton")
attention = pytest.importorskip("phalanx.kernels.cuda.attention")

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

    for function in (attention.kernels.prefill, attention.kernels.decode, attention.kernels.merge):
        monkeypatch.setattr(function, "device_caches", defaultdict(function.create_binder))
        monkeypatch.setattr(function, "run", functools.partial(compile_only, function.run))
    return kernels


def step(architecture, dtype, head_size, spans, window=0, offset=0):
    tables, num_blocks = random_tables([stop for _, stop in spans])
    layout = copy_to("cpu", make_layout(spans, tables), offset)
    qkv = torch.empty(len(layout.slots), (6 + 2 * 2) * head_size, dtype=dtype)
    cache = reference(dtype).new_cache(num_blocks, 2, head_size)
    attention.paged_attention(qkv, cache, layout, 0.1, window, architecture, multiprocessors=80)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_size"),
    [
        (75, torch.float16, 128),
        (75, torch.float32, 64),
        (80, torch.bfloat16, 80),
        (86, torch.float16, 128),
        (86, torch.float32, 128),
        (89, torch.bfloat16, 256),
        (90, torch.bfloat16, 128),
        (120, torch.bfloat16, 128),
    ],
    ids=str,
)
def test_the_kernels_fit_the_gpu(compiled, architecture, dtype, head_size):
    step(architecture, dtype, head_size, [(0, 5)])
    kernels = {kernel.name: kernel for kernel in compiled.values()}
    assert set(kernels) == {"prefill", "decode", "merge"}
    for name, kernel in kernels.items():
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
        # On tensor cores, float32 would be cut to TF32.
        if architecture >= 80 and name != "merge":
            assert ("mma." in kernel.asm["ptx"]) == (dtype != torch.float32)


@pytest.mark.parametrize("architecture", [86])
def test_nothing_compiles_after_the_first_prefill(compiled, architecture):
    run = functools.partial(step, architecture, torch.float16, 128)
    run([(0, 5)])
    for offset, sequences in enumerate([1, 2, 10, 16, 200]):
        for window in (0, 1, 16, 17, 2**40):
            run([(40, 41)] * sequences, window, offset)
            run([(0, 16)] * sequences, window, offset)
    assert len(compiled) == 3
