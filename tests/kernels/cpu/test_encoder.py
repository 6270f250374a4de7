"""An encoder's attention and activation, and pooling."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.ops import POOL_MODES


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attend(ops, qkv, lengths, heads):
    return ops.encoder_attention(qkv, ints([0, *itertools.accumulate(lengths)]), heads, max(lengths))


@pytest.mark.parametrize(("heads", "size", "spread"), [(3, 32, 1), (2, 5, 1), (1, 256, 1), (2, 26, 6)])
def test_attention_matches_torch_with_the_same_bits_in_any_batch(float_ops, reference, heads, size, spread):
    lengths = [1, 17, 0, 200, 48, 65]
    qkv = torch.randn(sum(lengths), 3 * heads * size) * spread
    together, tolerance = attend(float_ops, qkv, lengths, heads), 3e-6 * spread**3
    assert_close(together, attend(reference, qkv, lengths, heads), atol=tolerance, rtol=0)
    float_ops.set_threads(1)
    for own, result in zip(qkv.split(lengths), together.split(lengths), strict=True):
        assert torch.equal(attend(float_ops, own, [len(own)], heads), result)


def test_nan_spreads_through_its_own_sequence_and_no_other(float_ops):
    qkv = torch.randn(90, 3 * 8)
    qkv[[10, 79], 8] = torch.nan
    assert attend(float_ops, qkv, [10, 70, 10], 1).isnan().any(1).tolist() == [10 <= row < 80 for row in range(90)]


@pytest.mark.parametrize(("width", "heads"), [(10, 1), (12, 0), (3 * 257, 1)])
def test_heads_that_do_not_fit_are_refused(float_ops, width, heads):
    with pytest.raises(ValueError, match="are not 3 x"):
        attend(float_ops, torch.zeros(2, width), [2], heads)


@pytest.mark.parametrize("spread", [0.01, 2, 100, 1e30])
def test_exact_gelu(float_ops, spread):
    x = torch.randn(7, 579) * spread
    x[0, 0] = torch.nan
    expected = torch.nn.functional.gelu(x.double()).float()
    assert_close(float_ops.exact_gelu(x), expected, atol=4e-7, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("mode", POOL_MODES)
def test_pooling_gives_the_bits_of_the_reference_in_any_chunks(float_ops, reference, mode):
    x, spans = torch.randn(30, 37), ints([[0, 1, 0], [1, 0, 0], [4, 26, 3]])
    x[9, 2] = torch.nan
    whole, cut, expected = torch.full((3, 3, 37), -torch.inf if mode == "max" else 0.0)
    reference.pool_rows(x, spans, expected, mode)
    float_ops.pool_rows(x, spans, whole, mode)
    float_ops.pool_rows(x, ints([[0, 1, 0], [1, 0, 0], [4, 11, 3]]), cut, mode)
    float_ops.pool_rows(x, ints([[15, 15, 14]]), cut[2:], mode)
    for actual in (whole, cut):
        assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    rows = x[4:] * (torch.arange(4, 30)[:, None] if mode == "weighted" else 1)
    assert_close(whole[2], rows.amax(0) if mode == "max" else rows.sum(0), atol=1e-4, rtol=0, equal_nan=True)
