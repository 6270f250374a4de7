import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (15, 7), (16, 64), (41, 33), (125, 577)])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_matches_reference(ops, reference, rounds_inputs, rows, columns, biased):
    matrix = torch.randn(rows, columns).to(ops.dtype)
    bias = torch.randn(rows).to(ops.dtype) if biased else None
    ours, theirs = ops.pack(matrix, bias), reference.pack(matrix, bias)
    for tokens in (*range(10), 16, 200):
        x = torch.randn(tokens, columns)
        expected = reference.linear(x.bfloat16().float() if rounds_inputs else x, theirs)
        assert_close(ops.linear(x, ours), expected, atol=2e-4, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(ops, new_ops):
    matrix, bias, x = torch.randn(83, 1201), torch.randn(83), torch.randn(101, 1201)
    alone = new_ops(ops.dtype, 1)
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
def test_every_16_bit_value_widens_exactly(dtype, new_ops):
    ops = new_ops(dtype, 1)
    matrix = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    widened = ops.embed(torch.arange(256, dtype=torch.int32), ops.pack(matrix), 0)
    assert_close(widened, matrix.float(), atol=0, rtol=0, equal_nan=True)


def test_the_last_of_an_odd_number_of_columns_reads_nothing_of_the_next_token(ops):
    x = torch.randn(3, 7)
    x[1] = torch.nan
    assert ops.linear(x, ops.pack(torch.randn(20, 7))).isfinite().sum(1).tolist() == [20, 0, 20]


def test_a_sum_has_the_bits_that_its_instruction_set_is_defined_to_give(ops, rounds_inputs):
    """Processors of different makers may share a group, so the name of the set must be all that the bits depend on."""
    matrix, x = torch.randn(32, 200).to(ops.dtype), torch.randn(5, 200)
    found, expected = ops.linear(x, ops.pack(matrix)), torch.zeros(5, 32)
    for k in range(200):
        # A dot product takes the second of its pair first. A product of two float32 is exact in float64.
        inputs, column = (x[:, k ^ 1].bfloat16(), matrix[:, k ^ 1]) if rounds_inputs else (x[:, k], matrix[:, k])
        terms = torch.outer(inputs.double(), column.double())
        expected = (expected + (terms.float() if ops.instruction_set == "portable" else terms)).float()
    assert torch.equal(found, expected)
