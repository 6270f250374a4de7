import pytest
import torch
from torch.testing import assert_close

SHAPES = [(0, 8), (1, 1), (3, 13), (70, 579)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(float_ops, reference, shape, adds):
    x, ours, weight = torch.randn(shape) if adds else None, torch.randn(shape), torch.randn(shape[1])
    theirs = ours.clone()
    assert_close(float_ops.add_norm(x, ours, weight, 0.01), reference.add_norm(x, theirs, weight, 0.01))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spread", [1, 100])
def test_silu_gate(float_ops, reference, shape, spread):
    x = torch.randn(shape[0], 2 * shape[1]) * spread
    assert_close(float_ops.silu_gate(x), reference.silu_gate(x), atol=1e-30, rtol=2e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("adds", "mean"), [(False, 0), (True, 0), (True, 300)])
def test_add_layer_norm(float_ops, reference, shape, adds, mean):
    x, ours = torch.randn(shape) if adds else None, torch.randn(shape) + mean
    theirs, (weight, bias) = ours.clone(), torch.randn(2, shape[1])
    expected = reference.add_layer_norm(x, theirs, weight, bias, 0.01)
    assert_close(float_ops.add_layer_norm(x, ours, weight, bias, 0.01), expected, atol=1e-5 + mean * 2e-6, rtol=1e-5)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("tokens", "heads", "head_size"), [(0, 2, 8), (1, 1, 2), (3, 5, 22), (70, 3, 128)])
def test_norm_heads(float_ops, reference, tokens, heads, head_size):
    ours, weights = torch.randn(tokens, (heads + 1) * head_size), torch.randn(heads * head_size)
    theirs = ours.clone()
    float_ops.norm_heads(ours, weights, head_size, 0.01)
    reference.norm_heads(theirs, weights, head_size, 0.01)
    assert_close(ours, theirs)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spread", [1, 100, 1e20])
def test_gelu(float_ops, reference, shape, spread):
    x = torch.randn(shape) * spread
    assert_close(float_ops.gelu(x), reference.gelu(x), atol=5e-7, rtol=2e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_squared_relu(float_ops, reference, shape):
    x = torch.randn(shape)
    x[1:2, 0] = torch.nan
    assert_close(float_ops.squared_relu(x), reference.squared_relu(x), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spread", [1, 100])
def test_sigmoid_gate(float_ops, reference, shape, spread):
    ours, gate = torch.randn(shape), torch.randn(shape) * spread
    reference.sigmoid_gate(theirs := ours.clone(), gate)
    float_ops.sigmoid_gate(ours, gate)
    assert_close(ours, theirs, atol=1e-30, rtol=2e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_join_columns(float_ops, shape):
    left, right = torch.randn(shape), torch.randn(shape[0], 3)
    assert torch.equal(float_ops.join_columns(left, right), torch.cat([left, right], 1))


def test_add(float_ops):
    x, total = torch.randn(2, 37, 3001, generator=torch.Generator().manual_seed(0))
    expected = total + x
    float_ops.add(x, total)
    assert torch.equal(total, expected)


def test_take_rows(float_ops):
    x, rows = torch.randn(9, 3001), torch.tensor([8, 0, 0, 3, 5], dtype=torch.int32)
    assert torch.equal(float_ops.take_rows(x, rows), x[rows])
    assert float_ops.take_rows(x, rows[:0]).shape == (0, 3001)


def test_a_row_has_the_same_bits_alone(float_ops):
    x, weight = torch.randn(40, 582), torch.randn(582)

    def norm_heads(rows):
        rows = rows.clone()
        float_ops.norm_heads(rows, weight, 97, 1e-5)
        return rows

    for op in (
        float_ops.silu_gate,
        float_ops.gelu,
        norm_heads,
        lambda rows: float_ops.add_norm(rows, rows.clone(), weight, 1e-5),
        lambda rows: float_ops.add_layer_norm(rows, rows.clone(), weight, weight, 1e-5),
    ):
        assert torch.equal(torch.cat([op(row) for row in x.split(1)]), op(x))
