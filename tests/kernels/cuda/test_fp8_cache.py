"""Caches of E4M3, and caches whose blocks lie further apart than their size."""

from dataclasses import replace

import pytest
import torch

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import KVLayers
from phalanx.kernels.reference import ReferenceOps, to_cache
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables, rope_table
from tests.kernels.cuda.compare import assert_matches, copy_to

pytestmark = pytest.mark.gpu
E4M3 = torch.float8_e4m3fn
NAN_BYTE = 255
"""In every type, these bytes make NaN."""


def spaced_cache(ops, num_blocks, kv_heads, head_size):
    """The cache, and memory that has 64 bytes before each of its blocks and more after."""
    size = ops.block_bytes(kv_heads, head_size)
    memory = torch.full([num_blocks, size + -size % 64 + 128], NAN_BYTE, dtype=torch.uint8, device=ops.device)
    cache = ops.cache_in(memory[:, 64 : 64 + size], kv_heads, head_size)
    return replace(cache, key_scale=0.03, value_scale=0.011) if ops.cache_dtype == E4M3 else cache, memory


@pytest.mark.parametrize(("scale", "width"), [(1, 4096), (0.37, 4096), (3, 4095)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_number_is_rounded_as_by_the_reference(make_ops, dtype, scale, width):
    ops = make_ops(dtype, fp8_cache=True)
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(16, 4096)
    cache, slots = VectorCache(torch.empty(16, width, dtype=E4M3, device=ops.device), scale), torch.randperm(16).int()
    ops.store_vectors(x.to(ops.device)[:, :width], cache, slots.to(ops.device))
    actual, expected = cache.vectors.cpu()[slots], to_cache(x[:, :width], E4M3, scale)
    numbers = ~expected.float().isnan()
    assert torch.equal(actual.float().isnan(), ~numbers)
    assert torch.equal(actual.view(torch.uint8)[numbers], expected.view(torch.uint8)[numbers])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_code_is_widened_exactly(make_ops):
    """Each token sees one vector, and so returns it. The last two hold the codes of NaN."""
    ops, codes = make_ops(torch.float16, fp8_cache=True), torch.zeros(3 * BLOCK_SIZE, 258, dtype=torch.uint8)
    codes[0, :256] = torch.arange(256).where(torch.arange(256) % 128 != 127, 0)
    codes[BLOCK_SIZE], codes[2 * BLOCK_SIZE] = 127, 255
    cache, layout = VectorCache(codes.view(E4M3).to(ops.device)), make_layout([(0, 1)] * 3, [[0], [1], [2]], ops.device)
    actual = ops.latent_attention(torch.zeros(3, 258).half().to(ops.device), cache, layout, 256, 1)
    expected = codes[::BLOCK_SIZE, :256].view(E4M3).half()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "fp8_cache", "kv_heads", "head_size"),
    [
        (torch.float16, True, 2, 80),
        (torch.float16, True, 1, 512),
        (torch.float16, False, 2, 512),
        (torch.float32, True, 2, 6),
        (torch.float32, False, 1, 6),
    ],
    ids=str,
)
def test_storing_attending_and_copying(make_ops, dtype, fp8_cache, kv_heads, head_size):
    ops, plain = make_ops(dtype, fp8_cache=fp8_cache), ReferenceOps(torch.device("cpu"), dtype, fp8_cache)
    spans = [(30, 35), (20, 21), (0, 3)]
    tables, num_blocks = random_tables([stop for _, stop in spans])
    (ours, memory), (theirs, expected) = (spaced_cache(each, num_blocks, kv_heads, head_size) for each in (ops, plain))
    whole = make_layout([(0, stop) for _, stop in spans], tables)
    qkv = torch.randn(len(whole.slots), 4 * kv_heads * head_size).to(dtype)
    # Products with these are exact, so a fused multiply-add cannot change a rounding.
    cos_sin = rope_table(35, head_size).round()
    ops.rope_store(copy_to(ops.device, qkv), cos_sin.to(ops.device), ours, copy_to(ops.device, whole))
    plain.rope_store(qkv, cos_sin, theirs, whole)
    assert torch.equal(memory.cpu(), expected)

    layout, scale = make_layout(spans, tables), head_size**-0.5
    qkv = qkv[: len(layout.slots)]
    actual = ops.attention(qkv.to(ops.device), ours, copy_to(ops.device, layout), scale)
    assert_matches(actual, plain.attention(qkv, theirs, layout, scale))

    slots, blocks = whole.slots[: 2 * BLOCK_SIZE], torch.tensor([0, num_blocks - 1], dtype=torch.int32)
    for each, cache in (ops, ours), (plain, theirs):
        layers = KVLayers([cache])
        rows = torch.empty(layers.rows_shape(len(slots)), dtype=ops.cache_dtype, device=each.device)
        each.copy_out(layers, slots.to(each.device), rows)
        each.copy_in(layers, blocks.to(each.device), rows)
    assert torch.equal(memory.cpu(), expected)


def test_a_deterministic_decode_has_the_bits_of_a_chunk(make_ops):
    ops = make_ops(torch.float16, deterministic=True, fp8_cache=True)
    cache, _ = spaced_cache(ops, 5, 1, 16)
    tables, qkv = [[3, 0, 4, 1, 2]], torch.randn(70, 4 * 16).half().to(ops.device)
    ops.rope_store(qkv, rope_table(70, 16, ops.device), cache, layout := make_layout([(0, 70)], tables, ops.device))
    decode = ops.attention(qkv[66:67], cache, make_layout([(66, 67)], tables, ops.device), 0.25)
    assert torch.equal(decode, ops.attention(qkv, cache, layout, 0.25)[66:67])
