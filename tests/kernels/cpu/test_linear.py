import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.cpu.ops import CpuOps


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (15, 7), (16, 64), (41, 33), (125, 577)])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_matches_reference(ops, reference, rows, columns, biased):
    matrix = torch.randn(rows, columns).to(ops.dtype)
    bias = torch.randn(rows).to(ops.dtype) if biased else None
    ours, theirs = ops.pack(matrix, bias), reference.pack(matrix, bias)
    for tokens in (0, 1, 2, 3, 4, 5, 6, 7, 16, 200):
        x = torch.randn(tokens, columns)
        assert_close(ops.linear(x, ours), reference.linear(x, theirs), atol=2e-4, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(ops, portable):
    matrix, bias, x = torch.randn(83, 1201), torch.randn(83), torch.randn(101, 1201)
    alone = CpuOps(ops.dtype, 1, portable=portable)
    whole = alone.linear(x, alone.pack(matrix, bias))
    weight = ops.pack(matrix, bias)
    for size in (1, 2, 3, 5, 16, 101):
        assert torch.equal(torch.cat([ops.linear(part, weight) for part in x.split(size)]), whole)


def test_embed_reads_back_a_copy_of_a_strided_matrix(ops):
    source = torch.randn(60, 90).to(ops.dtype)
    for view in (source[3:40, 5:38], source.T, source[::2, ::3], source.double()):
        expected = view.float().clone()
        table = ops.pack(view)
        view.add_(1)
        assert torch.equal(ops.embed(torch.arange(len(view), dtype=torch.int32), table, 0), expected)


def test_embed_gives_zeros_for_other_ranks_tokens(ops, reference):
    matrix = torch.randn(21, 9).to(ops.dtype)
    ids = torch.tensor([0, 99, 100, 110, 120, 121, 2**31 - 1], dtype=torch.int32)
    assert torch.equal(ops.embed(ids, ops.pack(matrix), 100), reference.embed(ids, reference.pack(matrix), 100))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_exactly(dtype, portable):
    ops = CpuOps(dtype, 1, portable=portable)
    matrix = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    widened = ops.embed(torch.arange(256, dtype=torch.int32), ops.pack(matrix), 0)
    assert_close(widened, matrix.float(), atol=0, rtol=0, equal_nan=True)
