"""The element-wise kernels against the reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phalanx.kernels.recurrent import GroupNorm, StateHeads
from tests.kernels.cases import make_layout, random_tables, rope_table
from tests.kernels.cuda.compare import assert_matches, copy_to, nan_cache, reference

pytestmark = pytest.mark.gpu
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
# Vectors, widths that do not divide, misaligned rows, and more vectors than a thread block has threads.
each_width = pytest.mark.parametrize(("width", "offset"), [(1, 0), (64, 0), (64, 1), (577, 0), (2052, 0), (8200, 0)])


@each_dtype
@each_width
@pytest.mark.parametrize("adds", [True, False])
def test_add_norm(make_ops, dtype, width, offset, adds):
    ops = make_ops(dtype)
    # The squares of the last row overflow float16, and in the first eps matters.
    x, residual = (torch.randn(2, 3, width) * torch.tensor([[0.003], [1], [500]])).to(dtype)
    inputs = x if adds else None, residual, torch.randn(width).to(dtype)
    copies = [copy_to(ops.device, tensor, offset) for tensor in inputs]
    assert_matches(ops.add_norm(*copies, 1e-5), reference(dtype).add_norm(*inputs, 1e-5))
    assert torch.equal(copies[1].cpu(), residual)


@each_dtype
@each_width
@pytest.mark.parametrize("adds", [True, False])
def test_add_layer_norm(make_ops, dtype, width, offset, adds):
    ops = make_ops(dtype)
    # In the first row eps matters, the second has a mean, and the squares of the last overflow float16.
    x, residual = (torch.randn(2, 3, width) * torch.tensor([[0.003], [1], [500]]) + torch.tensor([[0], [5], [0]])).to(
        dtype
    )
    inputs = x if adds else None, residual, *torch.randn(2, width).to(dtype)
    copies = [copy_to(ops.device, tensor, offset) for tensor in inputs]
    assert_matches(ops.add_layer_norm(*copies, 1e-5), reference(dtype).add_layer_norm(*inputs, 1e-5))
    assert torch.equal(copies[1].cpu(), residual)


def test_a_large_mean_does_not_cancel_the_variance(make_ops):
    ops = make_ops(torch.float32)
    signs = torch.tensor([[1.0, -1.0] * 32], device=ops.device)
    out = ops.add_layer_norm(None, signs + 2**14, ops.vector(torch.ones(64)), ops.vector(torch.zeros(64)), 0)
    assert_matches(out, signs.cpu())


@each_dtype
@pytest.mark.parametrize(("heads", "head_size", "offset"), [(11, 128, 0), (8, 64, 1), (3, 6, 0), (2, 264, 0)])
def test_norm_heads(make_ops, dtype, heads, head_size, offset):
    ops = make_ops(dtype)
    qkv = (torch.randn(3, (heads + 2) * head_size) * torch.tensor([[0.003], [1], [500]])).to(dtype)
    weights = torch.randn(heads * head_size).to(dtype)
    copy = copy_to(ops.device, qkv, offset)
    ops.norm_heads(copy, copy_to(ops.device, weights, offset), head_size, 1e-5)
    reference(dtype).norm_heads(qkv, weights, head_size, 1e-5)
    assert_matches(copy, qkv)


@each_dtype
@each_width
def test_gelu(make_ops, dtype, width, offset):
    ops = make_ops(dtype)
    x = (3 * torch.randn(5, width)).to(dtype)
    x[:3, 0] = torch.tensor([-60000, 60000, torch.nan])
    assert_matches(ops.gelu(copy_to(ops.device, x, offset)), reference(dtype).gelu(x))


@each_dtype
@each_width
def test_sigmoid_gate_and_squared_relu(make_ops, dtype, width, offset):
    ops = make_ops(dtype)
    x, gate = (3 * torch.randn(2, 4, width)).to(dtype)
    x[3, 0], gate[:3, 0] = torch.nan, torch.tensor([-200, 200, torch.nan])
    copy = copy_to(ops.device, x, offset)
    assert_matches(ops.squared_relu(copy), reference(dtype).squared_relu(x))
    ops.sigmoid_gate(copy, copy_to(ops.device, gate, offset))
    reference(dtype).sigmoid_gate(x, gate)
    assert_matches(copy, x)


@each_dtype
@pytest.mark.parametrize(("count", "per_group", "size"), [(6, 3, 80), (40, 40, 3)])
def test_norm_groups_gives_the_same_bits_on_a_rank_with_part_of_a_group(make_ops, dtype, count, per_group, size):
    ops = make_ops(dtype)
    x, weights = (
        (torch.randn(2, count, size) * torch.tensor([0.003, 500])[:, None, None]).to(dtype),
        torch.randn(count, size),
    )
    squares = x.float().square().sum(2)

    def normed(ops, first, stop):
        norm = GroupNorm(StateHeads(stop - first, first, per_group, 1, size), weights[first:stop].flatten(), 1e-5)
        arguments = [copy_to(ops.device, part) for part in (x[:, first:stop].flatten(1), norm, squares)]
        ops.norm_groups(*arguments)
        return arguments[0].cpu()

    whole = normed(ops, 0, count)
    assert_matches(whole, normed(reference(dtype), 0, count))
    assert torch.equal(torch.cat([normed(ops, 0, 2), normed(ops, 2, count)], 1), whole)


@each_dtype
@each_width
def test_embed(make_ops, dtype, width, offset):
    ops = make_ops(dtype)
    table = reference(dtype).pack(torch.randn(5, width))
    token_ids = torch.tensor([10, 14, 9, 15, 12, -1, 2**31 - 1, -(2**31)], dtype=torch.int32)
    actual = ops.embed(copy_to(ops.device, token_ids, 1), copy_to(ops.device, table, offset), 10)
    assert torch.equal(actual.cpu(), reference(dtype).embed(token_ids, table, 10))


@each_dtype
@each_width
def test_silu_gate(make_ops, dtype, width, offset):
    ops = make_ops(dtype)
    x = (4 * torch.randn(5, 2 * width)).to(dtype)
    x[:3, 0] = torch.tensor([-200, 200, torch.nan])
    assert_matches(ops.silu_gate(copy_to(ops.device, x, offset)), reference(dtype).silu_gate(x))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "offset"),
    [(9, 3, 64, 0), (9, 3, 64, 1), (5, 1, 80, 0), (2, 2, 6, 0), (4, 2, 24, 0), (128, 8, 128, 0), (8, 2, 256, 0)],
)
def test_rope_store(make_ops, dtype, heads, kv_heads, head_size, offset):
    ops = make_ops(dtype)
    spans = [(0, 3), (40, 41), (14, 18)]
    tables, num_blocks = random_tables([stop for _, stop in spans])
    qkv = torch.randn(8, (heads + 2 * kv_heads) * head_size).to(dtype)
    cache = nan_cache(dtype, num_blocks, kv_heads, head_size)
    inputs = qkv, rope_table(41, head_size), cache, make_layout(spans, tables)
    copies = [copy_to(ops.device, value, offset) for value in inputs]
    ops.rope_store(*copies)
    reference(dtype).rope_store(*inputs)
    assert_matches(copies[0][:, : heads * head_size], qkv[:, : heads * head_size])
    assert_matches(copies[2].keys, cache.keys)
    torch.testing.assert_close(copies[2].values.cpu(), cache.values, rtol=0, atol=0, equal_nan=True)


def test_no_rows_is_no_launch(make_ops):
    ops = make_ops(torch.float32)
    assert ops.silu_gate(torch.empty(0, 16, device=ops.device)).shape == (0, 8)


def test_a_launch_that_the_driver_refuses_is_an_error(make_ops):
    ops = make_ops(torch.float32)
    with pytest.raises(RuntimeError, match=r"silu_gate failed with CUDA_ERROR_INVALID_VALUE: \w"):
        ops._context.launch("silu_gate", (1, 2**16), 32, None, None, 0)


def test_ops_run_on_a_thread_that_has_never_used_the_gpu(make_ops):
    ops = make_ops(torch.float32)
    x = torch.randn(2, 16)
    with ThreadPoolExecutor(1) as thread:
        actual = thread.submit(ops.silu_gate, x.to(ops.device)).result()
    assert_matches(actual, reference(torch.float32).silu_gate(x))
