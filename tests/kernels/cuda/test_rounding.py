"""Activations rounded to FP8."""

import pytest
import torch

from tests.kernels.cuda.compare import copy_to, rounded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize(
    ("dtype", "width", "offset"),
    [(torch.bfloat16, 2304, 0), (torch.float16, 131, 0), (torch.bfloat16, 256, 1), (torch.float32, 4104, 0)],
    ids=str,
)
def test_codes_and_scales_are_those_of_torch(make_ops, dtype, width, offset, group):
    ops = make_ops(dtype)
    x = (torch.randn(3, width) * torch.logspace(-4, 2, width)).to(dtype)
    x[1] = 0
    actual, (codes, scales) = ops.round_to_fp8(copy_to(ops.device, x, offset), group), rounded(x, group)
    assert torch.equal(actual.codes.cpu().view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(actual.scales.cpu(), scales)
    assert not codes[1].float().any() and scales.isfinite().all()


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("number", [torch.nan, -torch.inf])
def test_what_is_not_finite_stays_so_and_spoils_no_other_token(make_ops, number, group):
    ops = make_ops(torch.bfloat16)
    x = torch.randn(2, 256).bfloat16()
    x[0, 200] = number
    codes, scales = (part.cpu().float() for part in ops.round_to_fp8(x.to(ops.device), group))
    assert codes[0, 200].isnan() and not scales[-1, 0].isfinite()
    assert codes[1].isfinite().all() and scales[:, 1].isfinite().all()
