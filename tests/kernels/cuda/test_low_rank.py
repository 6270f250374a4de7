"""The kernels of LoRA adapters. On the emulator, Triton's interpreter runs them."""

import pytest
import torch

from phalanx.kernels.low_rank import LowRankShape
from tests.kernels.cuda.test_mixer_candidates import ARCHITECTURE, each_candidate
from tests.kernels.low_rank_cases import SHAPE, added, expected_sum, filled_bank, random_adapters

pytestmark = pytest.mark.gpu
large = pytest.mark.large


def inputs(ops, shape, slots):
    return [torch.randn(len(slots), width).to(ops.dtype).float() for width in (shape.columns, sum(shape.parts))]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float16, SHAPE._replace(columns=301)),
        pytest.param(torch.float32, SHAPE, marks=large),
        pytest.param(torch.bfloat16, LowRankShape(1024, (256, 136, 8)), marks=large),
    ],
)
def test_each_row_gets_its_own_adapter_with_the_bits_that_it_has_alone(make_ops, dtype, shape):
    ops, adapters, slots = make_ops(dtype, deterministic=True), random_adapters(shape), [1, -1, 2, *[3] * 14]
    x, base = inputs(ops, shape, slots)
    x[1] = torch.nan
    out = added(ops, filled_bank(ops, adapters, shape), slots, x, base)
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(out, expected_sum(adapters, slots, x, base), rtol=tolerance, atol=tolerance)
    assert torch.equal(out[1:3], base[1:3])
    assert torch.equal(added(ops, filled_bank(ops, adapters[::-1], shape, 33), [2], x[:1], base[:1]), out[:1])


@large
@pytest.mark.parametrize("deterministic", [False, True])
def test_candidates(make_ops, deterministic):
    ops, shape = make_ops(torch.float16, deterministic, architecture=ARCHITECTURE), SHAPE._replace(columns=600)
    adapters, slots = random_adapters(shape), [0, 1, 2, 3, -1, *[1] * 255]
    bank, (x, base) = filled_bank(ops, adapters, shape), inputs(ops, shape, slots)
    first, *others = each_candidate(ops, lambda: added(ops, bank, slots, x, base))
    for out in (first, *others):
        torch.testing.assert_close(out, expected_sum(adapters, slots, x, base), rtol=0.01, atol=0.01)
        assert torch.equal(out, first) or not deterministic
