"""An encoder's kernels, and a whole encoder."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import POOL_MODES
from phalanx.shard.device.self_check import check_kernels
from tests.kernels.cuda.compare import assert_matches, copy_to, reference
from tests.shard.models.encoders import saved

pytestmark = pytest.mark.gpu


def attend(ops, qkv, lengths, heads):
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return ops.encoder_attention(copy_to(ops.device, qkv), copy_to(ops.device, starts), heads, max(lengths)).cpu()


@pytest.mark.parametrize(("dtype", "heads", "size"), [(torch.float16, 2, 26), (torch.float32, 1, 32)])
def test_attention_matches_with_the_same_bits_in_any_batch(make_ops, dtype, heads, size):
    ops, lengths = make_ops(dtype), [1, 70, 0, 17]
    qkv = torch.randn(sum(lengths), 3 * heads * size).to(dtype)
    together = attend(ops, qkv, lengths, heads)
    assert_matches(together, attend(reference(dtype), qkv, lengths, heads))
    assert torch.equal(attend(ops, qkv[-17:], [17], heads), together[-17:])


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 304), (torch.float32, 13)])
def test_exact_gelu_and_pooling(make_ops, dtype, width):
    ops, x = make_ops(dtype), (2 * torch.randn(20, width)).to(dtype)
    x[7, 1] = torch.nan
    assert_matches(ops.exact_gelu(copy_to(ops.device, x)), reference(dtype).exact_gelu(x))
    spans = torch.tensor([[0, 1, 0], [1, 0, 0], [3, 17, 5]], dtype=torch.int32)
    for mode in POOL_MODES:
        actual = copy_to(ops.device, expected := torch.randn(3, width))
        ops.pool_rows(copy_to(ops.device, x), copy_to(ops.device, spans), actual, mode)
        reference(dtype).pool_rows(x, spans, expected, mode)
        assert_close(actual.cpu(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.large
def test_an_encoder_passes_its_self_check_and_matches_transformers(make_ops, tmp_path):
    model, inputs = saved.save_encoder(tmp_path), saved.random_inputs(3, 21)
    ops = make_ops(torch.float16, deterministic=True)
    encoder = saved.load_encoder(tmp_path, ops, specimens=(specimens := Specimens()))
    assert check_kernels(ops, encoder.subject(specimens, saved.VOCABULARY), lambda _: None) == {}
    together = saved.encode(encoder, inputs)
    assert_close(together, saved.expected_states(model, inputs), atol=0.03, rtol=0)
    assert torch.equal(saved.encode(encoder, inputs[1:], first_rows=True)[0], together[3])
