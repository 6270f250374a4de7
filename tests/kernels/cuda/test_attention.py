"""Paged attention against the reference, with NaN in every slot that no context holds."""

import pytest
import torch

from phalanx.kernels.ops import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables, rope_table
from tests.kernels.cuda.compare import assert_matches, copy_to, huge_cache, nan_cache, reference

pytestmark = pytest.mark.gpu
# A whole prompt, a decode, a later chunk, a prompt of one token, and two tokens across a block's edge.
MIXED = [(0, 19), (70, 71), (55, 69), (0, 1), (15, 17)]


@pytest.fixture(params=[torch.float16, torch.float32], ids=str)
def ops(request, make_ops):
    return make_ops(request.param)


def check(ops, spans, heads, kv_heads, head_size, window=0, scale=None):
    tables, num_blocks = random_tables([stop for _, stop in spans])
    # A masked read of a table gives block 0, so that one stays all NaN.
    tables = [[block + 1 for block in table] for table in tables]
    cache = nan_cache(ops.dtype, num_blocks + 1, kv_heads, head_size)
    slots = make_layout([(0, stop) for _, stop in spans], tables).slots
    for part in (cache.keys, cache.values):
        part[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = torch.randn(len(slots), kv_heads, head_size).to(ops.dtype)
    layout = make_layout(spans, tables)
    qkv = torch.randn(len(layout.slots), (heads + 2 * kv_heads) * head_size).to(ops.dtype)
    scale = scale or head_size**-0.5
    copies = copy_to(ops.device, qkv), copy_to(ops.device, cache), copy_to(ops.device, layout, offset=1)
    expected = reference(ops.dtype).attention(qkv, cache, layout, scale, window)
    assert expected.isfinite().all()
    assert_matches(ops.attention(*copies, scale, window), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(2, 2, 128), (6, 2, 64), (5, 1, 80), (7, 1, 96), (2, 1, 6), (1, 1, 256)]
)
def test_prefill_and_decode_in_one_batch(ops, heads, kv_heads, head_size):
    check(ops, MIXED, heads, kv_heads, head_size)


def test_a_group_larger_than_a_tile(ops):
    check(ops, [(20, 21), (3, 5)], 38, 2, 16)


@pytest.mark.parametrize("window", [1, 20, 2**40])
def test_a_sliding_window(ops, window):
    check(ops, [(60, 130), (99, 100), (0, 3)], 1, 1, 16, window)


@pytest.mark.parametrize("window", [0, 300])
def test_long_decodes_are_split_and_merged(ops, window):
    check(ops, [(1099, 1100), (255, 256), (256, 257), (4, 5)], 3, 1, 24, window)


def test_a_decode_that_uses_every_split(make_ops):
    check(make_ops(torch.float16), [(8191, 8192)], 2, 1, 16)


def test_scores_too_large_for_a_plain_softmax(make_ops):
    check(make_ops(torch.float16), [(599, 600), (70, 75)], 2, 1, 16, scale=20.0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: Triton's interpreter has no bfloat16")
def test_bfloat16(make_ops):
    check(make_ops(torch.bfloat16), [*MIXED, (1099, 1100)], 6, 2, 128)


def test_cache_offsets_past_32_bits(make_ops):
    ops, oracle = make_ops(torch.float16), reference(torch.float16)
    first_far = 2**31 // (2 * BLOCK_SIZE * 64)
    caches = huge_cache(ops.device, first_far + 5, 2, 64), nan_cache(torch.float16, 3, 2, 64)
    spans, cos_sin = [(0, 20), (0, 1)], rope_table(20, 64)
    far = make_layout(spans, [[first_far + 4, first_far], [first_far + 2]], ops.device)
    near = make_layout(spans, [[0, 1], [2]])
    qkv = torch.randn(21, 8 * 64).half()
    copy = copy_to(ops.device, qkv)
    ops.rope_store(copy, cos_sin.to(ops.device), caches[0], far)
    oracle.rope_store(qkv, cos_sin, caches[1], near)
    assert_matches(ops.attention(copy, caches[0], far, 0.125), oracle.attention(qkv, caches[1], near, 0.125))
