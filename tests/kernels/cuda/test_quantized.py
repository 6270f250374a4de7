"""The product with a packed weight, against the reference's product with the same weight unpacked."""

import dataclasses

import pytest
import torch

from phalanx.kernels.quantized import GROUP_SIZES, regroup
from tests.kernels.cuda.compare import assert_matches, copy_to, random_quantized, reference

pytestmark = pytest.mark.gpu
# The emulator is slow, and test_products.py gives it bfloat16.
DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * torch.cuda.is_available()]


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, make_ops):
    return make_ops(request.param)


def check(ops, tokens, matrix, bias=None):
    oracle, x = reference(ops.dtype), torch.randn(tokens, matrix.columns).to(ops.dtype)
    actual = ops.linear(copy_to(ops.device, x), ops.pack_quantized(matrix, bias))
    assert_matches(actual, oracle.linear(x, oracle.pack_quantized(matrix, bias)))


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", [4, 8])
def test_every_weight_is_unpacked_exactly(ops, bits, group_size):
    matrix = random_quantized(5, 3 * group_size, bits, group_size)
    # GPTQ's zeros can pass the largest code by one.
    matrix.zeros[0, 0] = min(2**bits, 255)
    columns = torch.arange(matrix.columns)
    # Without tensor cores a tile has few tokens, and the emulator would take long over them all.
    picked = columns[::7] if ops.dtype == torch.float32 else columns
    out = ops.linear((picked[:, None] == columns).to(ops.device, ops.dtype), ops.pack_quantized(matrix))
    assert torch.equal(out.cpu(), matrix.dense().to(ops.dtype).T[picked])


@pytest.mark.parametrize("tokens", [0, 3, 35, 131])
def test_each_tile_on_a_ragged_shape(ops, tokens):
    """The wide weight is split unevenly, and the narrow one is not split. Both end in half a step."""
    columns = 96 if tokens > 3 else 800
    check(ops, tokens, random_quantized(131, columns, 4, 32), torch.randn(131))


def test_more_tiles_of_tokens_than_a_band_holds(make_ops):
    check(make_ops(torch.float32), 150, random_quantized(70, 32, 8, 32))


def test_splits_that_are_left_with_no_step(make_ops):
    """33 steps in 8 splits are 5 for each, and none for the last."""
    check(make_ops(torch.float16), 1, random_quantized(3, 33 * 64, 8, 64))


def test_scattered_groups_of_uneven_sizes(ops):
    matrix, groups = random_quantized(9, 256, 4, 64), torch.randint(4, (203,))
    matrix = regroup(matrix.codes[:, :203], matrix.zeros, matrix.scales, groups, 4)
    assert matrix.sources is not None
    check(ops, 5, matrix, torch.randn(9))


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_stay_packed(ops, bits):
    weight = ops.pack_quantized(random_quantized(256, 512, bits))
    tensors = [getattr(weight, field.name) for field in dataclasses.fields(weight)]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors if isinstance(tensor, torch.Tensor))
    assert held == 256 * 512 * (bits + 32 / 128) / 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: too large to emulate")
@pytest.mark.parametrize(("rows", "columns"), [(7680, 5120), (3584, 9472)], ids=["llama-13b-qkv", "qwen-7b-down"])
@pytest.mark.parametrize("tokens", [1, 64, 1100])
def test_half_of_a_real_layer(make_ops, tokens, rows, columns):
    ops, matrix = make_ops(torch.float16), random_quantized(rows, columns)
    x = torch.randn(tokens, columns).half()
    expected = x.float() @ matrix.dense().half().float().T
    assert_matches(ops.linear(x.to(ops.device), ops.pack_quantized(matrix)), expected.half())
