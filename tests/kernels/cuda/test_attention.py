"""Paged attention against the reference, with NaN in every slot that no context holds."""

import pytest
import torch

from tests.kernels.cases import assert_ignores_freed_blocks, make_layout
from tests.kernels.cuda.compare import assert_matches, copy_to, random_cache, reference

pytestmark = pytest.mark.gpu
# A whole prompt, a decode, a later chunk, a prompt of one token, and two tokens across a block's edge.
MIXED = [(0, 19), (70, 71), (55, 69), (0, 1), (15, 17)]


@pytest.fixture
def ops(make_ops):
    return make_ops(torch.float16)


def check(ops, spans, heads, kv_heads, head_size, window=0, scale=None):
    tables, cache = random_cache(ops.dtype, spans, kv_heads, head_size, window)
    layout = make_layout(spans, tables)
    qkv = torch.randn(len(layout.slots), (heads + 2 * kv_heads) * head_size).to(ops.dtype)
    scale = scale or head_size**-0.5
    copies = copy_to(ops.device, qkv), copy_to(ops.device, cache), copy_to(ops.device, layout, offset=1)
    # The reference reads what lies before a window, and gives it no weight.
    cache.keys.nan_to_num_()
    cache.values.nan_to_num_()
    expected = reference(ops.dtype).attention(qkv, cache, layout, scale, window)
    assert expected.isfinite().all()
    assert_matches(ops.attention(*copies, scale, window), expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size"),
    [
        (torch.float16, 2, 2, 128),
        (torch.float16, 6, 2, 64),
        (torch.float16, 5, 1, 80),
        (torch.float16, 7, 1, 96),
        (torch.float16, 1, 1, 256),
        (torch.float32, 2, 1, 6),
        (torch.float32, 4, 2, 72),
    ],
    ids=str,
)
def test_prefill_and_decode_in_one_batch(make_ops, dtype, heads, kv_heads, head_size):
    check(make_ops(dtype), MIXED, heads, kv_heads, head_size)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_padding_of_a_graph_changes_no_row(make_ops, deterministic):
    """Empty sequences follow the real ones, and rows of NaN that belong to none."""
    ops = make_ops(torch.float16, deterministic)
    tables, cache = random_cache(ops.dtype, MIXED, 1, 16)
    layout = make_layout([*MIXED, (0, 0), (0, 0)], [*tables, [], []])
    tokens = len(layout.slots)
    qkv = torch.cat([torch.randn(tokens, 5 * 16), torch.full((30, 5 * 16), torch.nan)]).half()
    actual = ops.attention(*(copy_to(ops.device, part) for part in (qkv, cache, layout)), 0.25)
    assert_matches(
        actual[:tokens], reference(ops.dtype).attention(qkv[:tokens], cache, make_layout(MIXED, tables), 0.25)
    )


def test_a_group_larger_than_a_tile(ops):
    check(ops, [(20, 21), (3, 5)], 38, 2, 16)


@pytest.mark.parametrize("window", [1, 20, 2**40])
def test_a_sliding_window(ops, window):
    check(ops, [(60, 130), (99, 100), (0, 3)], 2, 1, 16, window)


@pytest.mark.parametrize(
    ("deterministic", "window", "head_size"), [(False, 1, 16), (False, 300, 16), (False, 37, 80), (True, 37, 16)]
)
def test_freed_blocks_change_no_bit(make_ops, deterministic, window, head_size):
    """A decode over the longest window is split, and a head of 80 is held in two parts."""
    assert_ignores_freed_blocks(make_ops(torch.float16, deterministic), window, head_size=head_size)


@pytest.mark.parametrize("window", [0, 300])
def test_long_decodes_are_split_and_merged(ops, window):
    check(ops, [(1099, 1100), (255, 256), (256, 257), (4, 5)], 2, 1, 16, window)


def test_a_decode_that_uses_every_split(make_ops):
    check(make_ops(torch.float16), [(4095, 4096)], 2, 1, 16)


def test_scores_too_large_for_a_plain_softmax(make_ops):
    check(make_ops(torch.float16), [(599, 600), (70, 75)], 2, 1, 16, scale=20.0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: Triton's interpreter has no bfloat16")
def test_bfloat16(make_ops):
    check(make_ops(torch.bfloat16), [*MIXED, (1099, 1100)], 6, 2, 128)
