"""Products with NVFP4, and with FP8 that has one scale for a row."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cuda.compare import assert_matches, copy_to, random_row_scaled, reference

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("bits", [4, 8], ids=["nvfp4", "fp8"])]
# The emulator is slow, and test_products.py gives it bfloat16.
DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * torch.cuda.is_available()]
EXACT = reference(torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_weight_is_widened_exactly(make_ops, bits, dtype):
    """NVFP4's scales are every finite E4M3 number that is not negative. The columns end in half a tile."""
    ops, matrix = make_ops(dtype), replace(random_row_scaled(22, 96, bits), row_scales=torch.ones(22))
    if bits == 4:
        matrix = replace(matrix, scales=(torch.arange(22 * 6) % 127).byte().view(torch.float8_e4m3fn).view(22, 6))
    out = ops.linear(torch.eye(96).to(ops.device, dtype), ops.pack_quantized(matrix))
    assert torch.equal(out.cpu().float(), matrix.dense().T)


@pytest.mark.parametrize("scattered", [False, True])
def test_a_row_is_scaled_before_its_bias_and_has_the_same_bits_in_any_batch(make_ops, bits, scattered):
    ops, matrix, bias = make_ops(torch.float16), random_row_scaled(67, 160, bits), torch.randn(67).half()
    if scattered:
        matrix = replace(matrix, columns=150, sources=torch.randint(150, [160], dtype=torch.int32))
    x, weight = torch.randn(35, matrix.columns).half(), ops.pack_quantized(matrix, bias)
    out = ops.linear(x.to(ops.device), weight)
    assert_matches(out, (x.float() @ matrix.dense().T + bias).half())
    assert torch.equal(ops.linear(copy_to(ops.device, x[33:34]), weight), out[33:34])


def test_experts_have_their_own_scales_and_keep_their_size(make_ops, bits):
    ops, shares = make_ops(torch.float16), [(random_row_scaled(32, 64, bits), None) for _ in range(3)]
    x, routing, experts = (
        torch.randn(5, 64).half(),
        EXACT.route(torch.randn(5, 3), 2, "all"),
        ops.pack_experts(shares, 3),
    )
    actual = ops.expert_linear(x.to(ops.device), experts, copy_to(ops.device, routing))
    assert_matches(actual, EXACT.expert_linear(x.float(), EXACT.pack_experts(shares, 3), routing).half())
    banks = [part.untyped_storage() for part in vars(experts.weights[0]).values() if isinstance(part, torch.Tensor)]
    assert sum(bank.nbytes() for bank in banks) == 3 * 32 * (64 * (4.5 if bits == 4 else 8) / 8 + 4)
