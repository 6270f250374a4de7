"""Every candidate for `expert_linear` against the reference, and the sort of choices against torch's."""

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.quantized import Quantized
from tests.kernels.cuda.compare import copy_to, reference
from tests.kernels.cuda.expert_cases import packed, random_matrix, routing_of

pytestmark = pytest.mark.gpu
EXACT = reference(torch.float32)
BF16, F16 = torch.bfloat16, torch.float16
CODINGS = ["dense", "int4/128", "symmetric/32", "int8", "scattered", "float8/128", "row_float8", "float4", "nvfp4"]


def large(*case):
    return pytest.param(*case, marks=pytest.mark.large)


def make_shares(count, rows, columns, coding, dtype, has_bias=True):
    biases = (torch.randn(rows).to(dtype) if has_bias else None for _ in range(count))
    matrices = (random_matrix(rows, columns, coding) for _ in range(count))
    return [(each.to(dtype) if coding == "dense" else each, bias) for each, bias in zip(matrices, biases, strict=True)]


def results(ops, x, shares, coding, routing):
    """Each candidate, with its product."""
    arguments = x.to(ops.device), ops.join_experts(packed(ops, shares, coding)), copy_to(ops.device, routing)
    found = [ops.expert_linear(*arguments).cpu()]
    offered = ops.menus.offers[ops.menus.last_asked[0]]
    for candidate in offered[1:]:
        with ops.menus.forcing(candidate):
            found.append(ops.expert_linear(*arguments).cpu())
    return dict(zip(offered, found, strict=True))


def assert_right(actual, x, shares, routing, name):
    expected = EXACT.expert_linear(x.float(), EXACT.pack_experts(shares, len(shares)), routing)
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5)
    assert_close(
        actual.float(), expected, atol=tolerance * expected.std().item(), rtol=tolerance, msg=f"{name}: {{}}".format
    )


@pytest.mark.parametrize(
    ("coding", "dtype"),
    [
        ("float4", BF16),
        *(large(coding, BF16) for coding in CODINGS if coding != "float4"),
        *(large(coding, dtype) for coding in CODINGS for dtype in (F16, torch.float32)),
    ],
    ids=str,
)
def test_every_candidate_matches_the_reference(make_ops, coding, dtype):
    """The second expert has no choice, and the last has several of the smaller tiles. No side is whole tiles."""
    columns = 70 if coding == "dense" else 256 if coding.endswith("128") else 160
    ops, shares = make_ops(dtype), make_shares(3, 67, columns, coding, dtype)
    x, routing = torch.randn(10, columns).to(dtype), routing_of([[2, 0]] + [[2, 2]] * 9, 3)
    found = results(ops, x, shares, coding, routing)
    assert len(found) == (1 if dtype == torch.float32 else 7) or ops.device.type == "cuda"
    for candidate, actual in found.items():
        assert_right(actual, x, shares, routing, candidate.name)


@pytest.mark.parametrize("coding", ["symmetric/32", "nvfp4", *map(large, ["dense", "float8/128", "int4/128"])])
def test_a_decode_of_few_narrow_experts_splits_its_sums_and_adds_the_bias_once(make_ops, coding):
    ops, shares = make_ops(BF16), make_shares(3, 19, 1152, coding, BF16)
    x, routing = torch.randn(1, 1152).to(BF16), routing_of([[2, 0]], 3)
    actual = ops.expert_linear(
        x.to(ops.device), ops.join_experts(packed(ops, shares, coding)), copy_to(ops.device, routing)
    )
    assert_right(actual.cpu(), x, shares, routing, coding)


@pytest.mark.large
@pytest.mark.parametrize("count", [1, 384])
def test_all_choices_on_one_expert_or_each_on_its_own(make_ops, count):
    ops, shares = make_ops(BF16), make_shares(count, 16, 32, "dense", BF16, has_bias=False)
    for chosen in (torch.full([131 if count == 1 else 20, 1], count - 1), torch.randperm(384)[:12].view(4, 3) % count):
        x, routing = torch.randn(chosen.numel(), 32).to(BF16), routing_of(chosen, count)
        for candidate, actual in results(ops, x, shares, "dense", routing).items():
            assert_right(actual, x, shares, routing, candidate.name)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("coding", ["int4", "int8", "float4", "row_float8"])
def test_every_code_is_widened_with_at_most_one_rounding(make_ops, coding, dtype):
    bits, is_float = 8 if coding.endswith("8") else 4, "float" in coding
    codes = (torch.arange(16 * 32).view(16, 32) + torch.arange(16)[:, None] % 2) % 2**bits
    codes = codes.masked_fill(is_float & (codes & 127 == 127), 0).byte()
    zeros = torch.randint(1 if is_float else 2**bits, (16, 1), dtype=torch.uint8)
    scales = 2.0 ** torch.arange(-10, 6)[:, None] if is_float else torch.rand(16, 1).half()
    row_scales = torch.ones(16) if coding == "row_float8" else None
    matrix = Quantized(codes, zeros, scales if row_scales is None else scales**0, bits, 32, None, is_float, row_scales)
    ops, routing = make_ops(dtype), routing_of([[0]] * 32, 1)
    x, experts = torch.eye(32).to(ops.device, dtype), ops.pack_experts([(matrix, None)], 1)
    assert torch.equal(ops.expert_linear(x, experts, copy_to(ops.device, routing)).cpu(), matrix.dense().T.to(dtype))


@pytest.mark.parametrize(
    ("coding", "columns", "architecture"),
    [("float8/128", 256, 90), large("float8/64", 192, 89), large("row_float8", 160, 89), large("row_float8", 160, 90)],
)
def test_fp8_tensor_cores_multiply_the_rounded_inputs(make_ops, coding, columns, architecture):
    """The inputs' magnitudes differ by token and by group, so that a scale from the wrong place shows."""
    ops, shares = make_ops(BF16, architecture=architecture), make_shares(3, 20, columns, coding, BF16)
    ops.fp8_inputs, routing = True, routing_of([[2, 0]] + [[2, 2]] * 8, 3)
    x = (torch.randn(9, columns) * (torch.rand(9, 2) + 0.2).repeat_interleave(128, 1)[:, :columns]).to(BF16)
    group = 0 if coding == "row_float8" else 128
    codes, scales = (part.cpu() for part in ops.round_to_fp8(x.to(ops.device), group))
    rounded = codes.float() * scales.T.repeat_interleave(group or columns, 1)[:, :columns]
    found = results(ops, x, shares, coding, routing)
    assert [candidate.rounds_inputs for candidate in found] == [True, False, False, True, True, True, True]
    for candidate, actual in found.items():
        assert_right(actual, rounded if candidate.rounds_inputs else x, shares, routing, candidate.name)


@pytest.mark.parametrize(
    ("coding", "fp8_inputs"),
    [("row_float8", True), large("float8/128", True), *(large(coding, False) for coding in CODINGS)],
)
def test_deterministic_candidates_give_a_row_the_same_bits_in_any_batch_and_share(make_ops, coding, fp8_inputs):
    ops = make_ops(BF16, deterministic=True, architecture=89 if fp8_inputs else 80)
    ops.fp8_inputs, shares = fp8_inputs, make_shares(2, 40, 256, coding, BF16)
    x, chosen, rows = torch.randn(18, 256).to(BF16), [[1]] * 17 + [[0]], torch.arange(5, 26)
    whole = results(ops, x, shares, coding, routing_of(chosen, 2))
    expected = next(iter(whole.values()))
    assert all(each.invariant and each.rounds_inputs == fp8_inputs for each in whole)
    assert all(torch.equal(actual, expected) for actual in whole.values())
    cut = [(matrix[rows] if coding == "dense" else matrix.take_rows(rows), bias[rows]) for matrix, bias in shares]
    for candidate, actual in results(ops, x[16:17], cut, coding, routing_of([[1]], 2)).items():
        assert torch.equal(actual, expected[16:17, rows]), candidate.name


def test_torchs_grouped_product_matches_the_reference(make_ops):
    """The emulator runs torch's CPU version, which checks the same shapes and strides."""
    ops, shares = make_ops(BF16, architecture=90), make_shares(4, 24, 40, "dense", BF16, has_bias=False)
    experts, routing = ops.pack_experts(shares, 4), routing_of([[3, 0], [2, 3], [0, 3]], 4)
    for inputs in (3, 6):
        x = torch.randn(inputs, 40).to(BF16)
        arguments = x.to(ops.device), experts, copy_to(ops.device, routing)
        ops.expert_linear(*arguments)
        (offered,) = ops.menus.offers.values()
        if ops.device.type == "cuda" and torch.cuda.get_device_capability() not in ((9, 0), (10, 0)):
            assert offered[-1].name != "grouped_mm"
        else:
            assert offered[-1].name == "grouped_mm"
        assert_right(offered[-1].run(*arguments).cpu(), x, shares, routing, offered[-1].name)


@pytest.mark.large
def test_row_scaled_fp8_without_a_bias_may_use_torchs_product(make_ops):
    ops, shares = make_ops(BF16, architecture=90), make_shares(4, 48, 64, "row_float8", BF16, has_bias=False)
    ops.fp8_inputs, x, routing = True, torch.randn(3, 64).to(BF16), routing_of([[3, 0], [2, 3], [0, 3]], 4)
    arguments = x.to(ops.device), ops.pack_experts(shares, 4), copy_to(ops.device, routing)
    ops.expert_linear(*arguments)
    last = ops.menus.offers[ops.menus.last_asked[0]][-1]
    is_hopper = ops.device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert (last.name == "scaled_grouped_mm") == is_hopper
    codes, scales = (part.cpu() for part in ops.round_to_fp8(arguments[0]))
    with pytest.MonkeyPatch.context() as patch:
        if ops.device.type == "cpu":
            patch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm_on_host)
        assert_right(last.run(*arguments).cpu(), codes.float() * scales.T, shares, routing, last.name)


def scaled_grouped_mm_on_host(a, b, scale_a, scale_b, offs, out_dtype, real=torch._scaled_grouped_mm):
    """torch has no CPU version, but its meta version checks the arguments as its CUDA version does."""
    meta = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (a, b, scale_a, scale_b, offs)
    ]
    real(*meta, out_dtype=out_dtype)
    owners = torch.bucketize(torch.arange(len(a)), offs, right=True)
    return ((a.float()[:, None] @ b.float()[owners])[:, 0] * scale_a[:, None] * scale_b[owners]).to(out_dtype)


@pytest.mark.parametrize(("tokens", "count", "choices"), [(0, 3, 2), (1, 1, 1), (150, 5, 4), large(3, 384, 8)])
def test_choices_are_sorted_as_torch_sorts_them(make_ops, tokens, count, choices):
    """600 choices take a thread block two turns."""
    ops, logits = make_ops(F16), torch.randn(tokens, count).half()
    actual, expected = ops.route(logits.to(ops.device), choices, "chosen"), EXACT.route(logits, choices, "chosen")
    assert torch.equal(actual.order.cpu(), expected.order) and torch.equal(actual.starts.cpu(), expected.starts)
