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


def test_take_rows(float_ops):
    x, rows = torch.randn(9, 3001), torch.tensor([8, 0, 0, 3, 5], dtype=torch.int32)
    assert torch.equal(float_ops.take_rows(x, rows), x[rows])
    assert float_ops.take_rows(x, rows[:0]).shape == (0, 3001)


def test_a_row_has_the_same_bits_alone(float_ops):
    x, weight = torch.randn(40, 582), torch.randn(582)
    for op in (float_ops.silu_gate, lambda rows: float_ops.add_norm(rows, rows.clone(), weight, 1e-5)):
        assert torch.equal(torch.cat([op(row) for row in x.split(1)]), op(x))
