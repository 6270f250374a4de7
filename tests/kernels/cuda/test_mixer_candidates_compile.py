"""Every candidate of the mixers compiles, fits its GPU, and keeps its inner loop in registers."""

import functools
import re

import pytest
import torch

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.reference import ReferenceOps
from tests.kernels.cases import make_layout
from tests.kernels.cuda import test_triton_compiles as defaults
from tests.kernels.cuda.compiling import SHARED_MEMORY_KIB, compile_only, constant
from tests.kernels.cuda.machine_code import dump, usage

flash = pytest.importorskip("phalanx.kernels.cuda.attention.flash")
paged, latent, splits = defaults.attention, defaults.latent, defaults.splits
LAYOUT = make_layout([(0, 5)], [[0]])
empty = functools.partial(torch.empty, dtype=torch.bfloat16)


def swept(*cases):
    return [pytest.param(*case, marks=pytest.mark.large) for case in cases]


def inner_loop(cubin):
    """The opcodes of the shortest loop that uses tensor cores."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*?);", dump(cubin, "-sass"))
    jumps = [(re.findall(r"0x\w+", rest)[-1], at) for at, opcode, rest in lines if opcode in ("BRA", "BRA.U")]
    loops = [[opcode for at, opcode, _ in lines if int(a, 16) <= int(at, 16) <= int(b, 16)] for a, b in jumps]
    return min((loop for loop in loops if any(re.match(r"HG?MMA", opcode) for opcode in loop)), key=len)


def assert_all_fit(kernels, architecture):
    """A deterministic kernel holds two sets of sums. Only it may move some to memory, and only between parts."""
    assert kernels
    for kernel in kernels.values():
        label = f"{kernel.name} {list(kernel.src.constants.values())}"
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024, label
        defaults.assert_avoids_known_bugs(kernel, architecture)
        if usage(kernel.asm["cubin"])["STACK"]:
            assert constant(kernel, "EXACT"), label
            assert not [opcode for opcode in inner_loop(kernel.asm["cubin"]) if opcode[:3] in ("LDL", "STL")], label


@pytest.mark.parametrize(
    ("architecture", "head_size", "fp8_cache", "deterministic"),
    [
        pytest.param(90, 128, False, True, marks=pytest.mark.slow),
        *swept(*((each, 128, fp8, False) for each in (80, 90, 100) for fp8 in (False, True))),
        *swept((80, 128, False, True), (100, 128, False, True), (90, 128, True, True), (90, 256, False, True)),
        *swept((86, 128, False, False), (80, 64, False, False), (90, 64, False, False)),
    ],
)
def test_paged_attention(monkeypatch, architecture, head_size, fp8_cache, deterministic):
    kernels, target = compile_only(monkeypatch, architecture), splits.MixerTarget(architecture, 132, deterministic)
    shape = paged.PagedShape(torch.bfloat16, 32, 8, head_size, fp8_cache)
    cache = ReferenceOps(torch.device("cpu"), shape.dtype, fp8_cache).new_cache(1, 8, head_size)
    for kind in ("decode", "prefill"):
        for candidate in paged.offer(kind, shape, target):
            candidate.run(empty(5, 48 * head_size), cache, LAYOUT, 0.1)
    assert_all_fit(kernels, architecture)


@pytest.mark.parametrize(
    ("architecture", "fp8_cache", "deterministic"),
    swept(
        *((each, False, exact) for each in (80, 90, 100) for exact in (False, True)),
        (90, True, False),
        (89, True, True),
    ),
)
def test_latent_attention(monkeypatch, architecture, fp8_cache, deterministic):
    kernels, target = compile_only(monkeypatch, architecture), splits.MixerTarget(architecture, 132, deterministic)
    cache = VectorCache(torch.empty(16, 576, dtype=torch.float8_e4m3fn if fp8_cache else torch.bfloat16))
    for selected in (None, torch.empty(5, 2048, dtype=torch.int32)):
        for candidate in latent.offer(torch.bfloat16, fp8_cache, target):
            candidate.run(empty(5, 16 * 576), cache, LAYOUT, 512, 0.1, selected)
    assert_all_fit(kernels, architecture)
    uses_wgmma = any("wgmma." in kernel.asm["ptx"] for kernel in kernels.values())
    assert uses_wgmma == (architecture == 90 and not fp8_cache and not deterministic)


@pytest.mark.parametrize("architecture", swept((80,), (90,), (100,)))
def test_the_indexer_head_products_and_page_tables(monkeypatch, architecture):
    kernels, target = compile_only(monkeypatch, architecture), splits.MixerTarget(architecture, 132)
    for candidate in defaults.indexer.offer(torch.bfloat16, 64, target, lambda *_: None):
        candidate.run(empty(5, 64 * 128), empty(5, 64), VectorCache(empty(16, 128)), LAYOUT, 2048, 200_000)
    matrices = ReferenceOps(torch.device("cpu"), torch.bfloat16).pack_heads(empty(16, 512, 128))
    for candidate in defaults.head_linear.offer(torch.bfloat16, target):
        candidate.run(empty(5, 16 * 192), matrices)
    flash.list_pages[(1,)](*[LAYOUT.context_lens] * 6, 1, 1, 1)
    assert_all_fit(kernels, architecture)
