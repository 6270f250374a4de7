"""Triton compiles what attention and the products launch, for each architecture, with no GPU and no driver.

.ci/run runs this file under the Triton of constraints.txt, and under 3.6, which the oldest supported torch brings.
"""

import functools
import re

import pytest
import torch
from packaging.version import Version

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import PLAIN, Softening
from phalanx.kernels.reference import ReferenceOps
from tests.kernels.cases import make_layout, random_tables
from tests.kernels.cuda.compare import copy_to, random_quantized, reference
from tests.kernels.cuda.compiling import SHARED_MEMORY_KIB, compile_only, constant, main_loop
from tests.kernels.cuda.machine_code import usage

pytestmark = pytest.mark.slow
triton = pytest.importorskip("triton")
attention = pytest.importorskip("phalanx.kernels.cuda.attention.paged")
head_linear = pytest.importorskip("phalanx.kernels.cuda.attention.head_linear")
indexer = pytest.importorskip("phalanx.kernels.cuda.attention.indexer")
latent = pytest.importorskip("phalanx.kernels.cuda.attention.latent")
splits = pytest.importorskip("phalanx.kernels.cuda.attention.splits")
quantized = pytest.importorskip("phalanx.kernels.cuda.products.quantized_linear")


@pytest.fixture
def compiled(monkeypatch, architecture):
    return compile_only(monkeypatch, architecture)


def assert_avoids_known_bugs(kernel, architecture):
    """Reads the compiler's output for the patterns of triton_bugs.py, and asks that module nothing."""
    ttgir, is_old = kernel.asm["ttgir"], Version(triton.__version__) < Version("3.9")
    if "wgmma." in kernel.asm["ptx"]:
        assert not is_old or kernel.metadata.num_warps == 4
        from_registers = re.search(r"warp_group_dot .*: tensor<", ttgir)
        assert bool(from_registers) == (kernel.name in ("paged", "packed_product"))
        if from_registers and Version(triton.backends.nvidia.compiler.get_ptxas(90).version) < Version("13.3"):
            assert set(re.findall(r"pendings = (\d+)", ttgir)) == {"0"}
    if kernel.name == "paged" and architecture in (100, 103) and is_old:
        assert "tc_gen5_mma" not in ttgir


def attend(architecture, qkv, cache, layout, window=0, softening=PLAIN, deterministic=False):
    """With the default tile of a decode, and with that of a prefill."""
    shape, target = (
        attention.PagedShape.of(qkv, cache, window, softening),
        splits.MixerTarget(architecture, 132, deterministic),
    )
    for kind in ("decode", "prefill"):
        attention.offer(kind, shape, target)[0].run(qkv, cache, layout, 0.1, window, softening)


def name_of(kernel):
    """Paged attention has one kernel, whose tile has 16 rows for a decode."""
    return kernel.name if kernel.name != "paged" else "decode" if constant(kernel, "ROWS") == 16 else "prefill"


def step(architecture, dtype, head_size, spans, window=0, offset=0, deterministic=False):
    """Attention over the heads of Llama-3-8B."""
    tables, num_blocks = random_tables([stop for _, stop in spans])
    layout = copy_to("cpu", make_layout(spans, tables), offset)
    qkv = torch.empty(len(layout.slots), (32 + 2 * 8) * head_size, dtype=dtype)
    ops = reference(dtype)
    cache = ops.new_cache(num_blocks, 8, head_size)
    attend(architecture, qkv, cache, layout, window, deterministic=deterministic)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_size"),
    [
        (75, torch.float16, 128),
        (80, torch.bfloat16, 80),
        (86, torch.float16, 128),
        (86, torch.float32, 128),
        (89, torch.bfloat16, 256),
        (90, torch.bfloat16, 128),
        (100, torch.bfloat16, 128),
        (103, torch.bfloat16, 80),
        (120, torch.bfloat16, 96),
    ],
    ids=str,
)
def test_the_kernels_fit_the_gpu(compiled, architecture, dtype, head_size):
    step(architecture, dtype, head_size, [(0, 5)])
    assert {kernel.name for kernel in compiled.values()} == {"paged", "merge"}
    for kernel in compiled.values():
        name, ptx, resources = name_of(kernel), kernel.asm["ptx"], usage(kernel.asm["cubin"])
        assert resources["STACK"] == 0, f"{name} spills registers"
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
        assert_avoids_known_bugs(kernel, architecture)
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


@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.float16), (90, torch.bfloat16)], ids=str)
def test_heads_of_256_fit_the_smallest_shared_memory(compiled, architecture, dtype):
    """The heads are those of Qwen3.5-27B. Each kind of tile is tried once: with tensor cores, and without."""
    layout, cache = make_layout([(0, 5)], [[0]]), reference(dtype).new_cache(1, 4, 256)
    attend(architecture, torch.empty(5, (24 + 2 * 4) * 256, dtype=dtype), cache, layout)
    assert {kernel.name for kernel in compiled.values()} == {"paged", "merge"}
    for kernel in compiled.values():
        assert kernel.metadata.shared <= min(SHARED_MEMORY_KIB.values()) * 1024
        assert_avoids_known_bugs(kernel, architecture)


def assert_fits_on_tensor_cores(kernel, architecture):
    assert usage(kernel.asm["cubin"])["STACK"] == 0, f"{kernel.name} spills registers"
    assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
    if not kernel.name.startswith("merge"):
        assert "mma." in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"], kernel.name
    assert_avoids_known_bugs(kernel, architecture)


@pytest.mark.parametrize(
    ("architecture", "head_size", "fp8_cache"),
    [(80, 128, True), (86, 512, False), (89, 256, True), (90, 128, True), (90, 512, False), (100, 512, True)],
)
def test_fp8_caches_and_heads_of_512_fit(compiled, architecture, head_size, fp8_cache):
    cache = ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8_cache).new_cache(1, 2, head_size)
    qkv = torch.empty(5, (16 + 2 * 2) * head_size, dtype=torch.bfloat16)
    attend(architecture, qkv, cache, make_layout([(0, 5)], [[0]]))
    assert {kernel.name for kernel in compiled.values()} == {"paged", "merge"}
    for kernel in compiled.values():
        assert_fits_on_tensor_cores(kernel, architecture)


@pytest.mark.parametrize(
    ("architecture", "heads", "fp8_cache"),
    [(80, 16, True), (86, 8, True), (89, 20, False), (90, 16, False), (100, 128, True)],
)
def test_latent_attention_and_its_indexer_compile_once_and_fit(compiled, architecture, heads, fp8_cache):
    """The sizes are those of DeepSeek-V3.2."""
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8_cache)
    latents, keys = (VectorCache(torch.empty(16, width, dtype=ops.cache_dtype)) for width in (576, 128))
    empty, matrices = functools.partial(torch.empty, dtype=ops.dtype), ops.pack_heads(torch.empty(heads, 512, 128))
    target = splits.MixerTarget(architecture, 132)
    select = indexer.offer(ops.dtype, 64, target, launch=lambda *_: None)[0].run
    for offset, spans in enumerate([[(0, 1)], [(0, 2)], [(0, 16)] * 100, [(4, 5)] * 16]):
        layout = copy_to("cpu", make_layout(spans, [[0]] * len(spans)), offset)
        tokens = len(layout.slots)
        head_linear.offer(ops.dtype, target)[0].run(empty(tokens, heads * 192), matrices)
        inputs = empty(tokens, 64 * 128), empty(tokens, 64), keys, layout
        selected = select(*inputs, 2048, 200_000)
        for chosen in (None, selected):
            latent.offer(ops.dtype, fp8_cache, target)[0].run(
                empty(tokens, heads * 576), latents, layout, 512, 0.1, chosen
            )
        assert len(compiled) == 5
    for kernel in compiled.values():
        assert_fits_on_tensor_cores(kernel, architecture)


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
    assert len(first) == (2 if deterministic else 3)


@pytest.mark.parametrize(
    ("architecture", "dtype", "bits", "group_size", "deterministic"),
    [
        (75, torch.float16, 4, 128, False),
        (80, torch.float16, 4, 128, False),
        (86, torch.float32, 8, 64, False),
        (89, torch.bfloat16, 8, 32, True),
        (90, torch.float16, 4, 128, False),
        (90, torch.bfloat16, 8, 128, True),
        (100, torch.bfloat16, 4, 128, False),
        (120, torch.bfloat16, 4, 64, True),
    ],
    ids=str,
)
def test_packing_compiles_all_that_a_weight_needs(compiled, architecture, dtype, bits, group_size, deterministic):
    product = quantized.QuantizedLinear(dtype, architecture, 132, deterministic)
    bias = torch.zeros(256, dtype=dtype)
    weight = product.pack(random_quantized(256, 4096, bits, group_size), bias, torch.device("cpu"))
    assert product.compile(weight) == {}
    packed = set(compiled)
    for tokens in (1, 2, 16, 33, 128, 129, 1024, 20_000):
        product.multiply(torch.empty(tokens, 4096, dtype=dtype), weight)
    assert set(compiled) == packed

    for kernel in compiled.values():
        assert usage(kernel.asm["cubin"])["STACK"] == 0, f"{kernel.name} spills registers"
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024
        assert_avoids_known_bugs(kernel, architecture)
        if kernel.name == "add_parts" or architecture < 80:
            continue
        loop = " ".join(main_loop(kernel.asm["cubin"]))
        assert (("HGMMA" if architecture == 90 else "HMMA") in loop) == (dtype != torch.float32)
        # The tensor cores of sm_100 take no operand from registers, and the kernel is not arranged for that.
        if dtype != torch.float32 and architecture != 100:
            assert re.search(r"LDGSTS\S*\.128", loop), "the next tiles should be copied 16 bytes at a time"
            assert not re.search(r"\b(STS|SHFL|LDG\b|I2F)", loop), "a thread should unpack only its own words, by masks"


@pytest.mark.parametrize("architecture", [90, 120])
def test_softened_attention_compiles(compiled, architecture):
    layout, cache = make_layout([(0, 5)], [[0]]), reference(torch.bfloat16).new_cache(1, 1, 64)
    qkv, softening = torch.empty(5, 640, dtype=torch.bfloat16), Softening(50, torch.zeros(8, dtype=torch.bfloat16))
    attend(architecture, qkv, cache, layout, softening=softening)
    assert len(compiled) == 3
    for kernel in compiled.values():
        assert_avoids_known_bugs(kernel, architecture)
