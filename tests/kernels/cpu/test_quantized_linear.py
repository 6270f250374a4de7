import dataclasses

import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.quantized import GROUP_SIZES, Quantized, regroup
from tests.kernels.cases import ROW_CODINGS, random_coded


def random_matrix(rows, groups, group_size, bits):
    codes = torch.randint(2**bits, (rows, groups * group_size), dtype=torch.uint8)
    zeros = torch.randint(2**bits, (rows, groups), dtype=torch.uint8)
    return Quantized(codes, zeros, (torch.randn(rows, groups) / 2**bits).half(), bits, groups * group_size)


def scattered_matrix(rows, bits):
    """Groups of uneven sizes in no order, so it has sources and padding."""
    matrix = random_matrix(rows, 5, 64, bits)
    return regroup(matrix.codes[:, :301], matrix.zeros, matrix.scales, torch.randint(5, (301,)), bits)


def assert_within_rounding(ops, weight, x, matrix, bias=None):
    """Within a few float32 roundings of the sum of the terms' sizes, unless bytes.h rounds the inputs to 15 bits."""
    is_coarse = ops.dtype != torch.float32 and ops.instruction_set not in ("avx2", "portable")
    out = ops.linear(x, weight)
    dense, x = matrix.dense().double(), x.double()
    expected, size = x @ dense.T, x.abs() @ dense.abs().T
    if bias is not None:
        expected, size = expected + bias, size + bias.abs()
    assert out.shape == expected.shape
    assert ((out - expected).abs() <= (2**-12 if is_coarse else 2**-20) * size).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize(("rows", "groups", "biased"), [(0, 1, True), (1, 1, False), (48, 9, False), (125, 3, True)])
def test_matches_the_dequantised_matrix(ops, bits, group_size, rows, groups, biased):
    matrix, bias = (
        random_matrix(rows, groups, group_size, bits),
        torch.randn(rows).to(ops.dtype).float() if biased else None,
    )
    weight = ops.pack_quantized(matrix, bias)
    for tokens in (0, 1, 2, 3, 4, 5, 6, 7, 50):
        x = torch.randn(tokens, matrix.columns)
        assert_within_rounding(ops, weight, x, matrix, bias)


@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_is_read_back_exactly_from_a_strided_matrix(ops, bits):
    whole = random_matrix(90, 4, 32, bits)
    matrix = Quantized(whole.codes[::2, 32:], whole.zeros[::2, 1:], whole.scales[::2, 1:], bits, 96)
    assert torch.equal(ops.linear(torch.eye(96), ops.pack_quantized(matrix)).T, matrix.dense())


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(ops, bits):
    codes, zeros = torch.full((3, 128), 2**bits - 1, dtype=torch.uint8), torch.zeros(3, 1, dtype=torch.uint8)
    matrix = Quantized(codes, zeros, torch.ones(3, 1).half(), bits, 128)
    weight, x = ops.pack_quantized(matrix), torch.tensor([[2.0**99], [-1.0], [2.0**-70], [0.0]]).repeat(1, 128)
    # Beside a 1, each of this number's two lower digits in csrc/digits.h is the least that there is.
    x = torch.cat([x, torch.full((1, 128), -(64 + 64 * 128) / 2**20).index_fill(1, torch.tensor([0, 64]), 1)])
    for part in (x, *x.split(1)):
        assert_within_rounding(ops, weight, part, matrix)


def test_an_outlier_costs_other_groups_no_precision(float_ops):
    matrix, x = random_matrix(20, 3, 32, 4), torch.randn(2, 96)
    matrix.scales[:, 1] = 0
    weight = float_ops.pack_quantized(matrix)
    assert torch.equal(float_ops.linear(x.index_fill(1, torch.tensor(40), 1e6), weight), float_ops.linear(x, weight))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_reaches_only_its_own_outputs(float_ops, value):
    x = torch.randn(3, 64)
    x[1, 37] = value
    finite = float_ops.linear(x, float_ops.pack_quantized(random_matrix(20, 2, 32, 8))).isfinite()
    assert finite.sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("bits", [4, 8])
def test_sources_pick_the_inputs(float_ops, bits):
    matrix = scattered_matrix(37, bits)
    assert len(matrix.sources) > matrix.columns
    x = torch.randn(9, matrix.columns)
    assert_within_rounding(float_ops, float_ops.pack_quantized(matrix), x, matrix)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(ops, new_ops, bits):
    alone, bias = new_ops(ops.dtype, 1), torch.randn(83)
    for matrix in (random_matrix(83, 19, 64, bits), scattered_matrix(83, bits)):
        x = torch.randn(101, matrix.columns)
        whole, weight = alone.linear(x, alone.pack_quantized(matrix, bias)), ops.pack_quantized(matrix, bias)
        for size in (1, 2, 3, 4, 5, 16, 101):
            assert torch.equal(torch.cat([ops.linear(part, weight) for part in x.split(size)]), whole)


def test_a_replay_follows_its_input(float_ops):
    first = float_ops.pack_quantized(scattered_matrix(64, 4))
    second = float_ops.pack_quantized(random_matrix(70, 2, 32, 8))
    x = torch.empty(3, first.columns)

    def forward():
        return float_ops.linear(float_ops.linear(x, first), second)

    replay = float_ops.capture(forward)
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), forward())


@pytest.mark.parametrize(("bits", "bits_a_weight"), [(4, 4.25), (8, 8.25)])
def test_weights_stay_packed(float_ops, bits, bits_a_weight):
    assert float_ops.pack_quantized(random_matrix(32, 2, 128, bits)).data.nbytes * 8 == 32 * 256 * bits_a_weight


@pytest.mark.parametrize(
    ("coding", "row_bytes"), [("float4", 128 + 8), ("nvfp4", 128 + 16 + 4), ("row_float8", 256 + 4)]
)
def test_minifloats_keep_their_size_on_disk(coding, row_bytes):
    assert CpuOps(torch.float32, 1).pack_quantized(random_coded(32, 256, coding)).data.nbytes == 32 * row_bytes


@pytest.mark.parametrize("coding", ["float4", *ROW_CODINGS])
@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (83, 224)])
def test_minifloats_match_the_dequantised_matrix_in_any_batch(float_ops, coding, rows, columns):
    matrix, bias, x = random_coded(rows, columns, coding), torch.randn(rows), torch.randn(21, columns)
    assert torch.equal(float_ops.linear(torch.eye(columns), float_ops.pack_quantized(matrix)).T, matrix.dense())
    weight = float_ops.pack_quantized(matrix, bias)
    assert_within_rounding(float_ops, weight, x, matrix, bias)
    for size in (1, 2, 5):
        assert torch.equal(
            torch.cat([float_ops.linear(part, weight) for part in x.split(size)]), float_ops.linear(x, weight)
        )


def test_bad_row_scales_never_reach_a_kernel():
    ops, nvfp4, fp8 = CpuOps(torch.float32, 1), *(random_coded(3, 64, coding) for coding in ROW_CODINGS)
    for message, matrix, changes in [
        ("row_scales must be", nvfp4, {"row_scales": torch.ones(2)}),
        ("scales must be a contiguous torch.float8", nvfp4, {"scales": nvfp4.scales.float()}),
        ("not 4 groups", nvfp4, {"stored": nvfp4.codes.repeat(1, 2)}),
        ("scale 1 in every group", fp8, {"scales": 2 * fp8.scales}),
        ("Only minifloats", fp8, {"is_float": False}),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.pack_quantized(dataclasses.replace(matrix, **changes))


def test_a_bad_matrix_never_reaches_a_kernel():
    ops, matrix = CpuOps(torch.float32, 1), random_matrix(3, 2, 32, 4)
    sources = torch.arange(64, dtype=torch.int32)
    for message, changes in [
        ("4 or 8 bits", {"bits": 3}),
        ("codes must be", {"stored": matrix.codes.int()}),
        ("scales must be", {"scales": matrix.scales.float()}),
        ("zeros must be", {"zeros": matrix.zeros[:2]}),
        ("not 2 groups", {"stored": matrix.codes[:, :32]}),
        ("need sources", {"columns": 60}),
        ("sources must be a", {"sources": sources[:60]}),
        ("among the 64 columns", {"sources": sources + 1}),
        ("among the 64 columns", {"sources": sources - 1}),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.pack_quantized(dataclasses.replace(matrix, **changes))
    with pytest.raises(ValueError, match="bias must be"):
        ops.pack_quantized(matrix, torch.zeros(4))
    with pytest.raises(ValueError, match="packed weight"):
        ops.embed(sources, ops.pack_quantized(matrix), 0)
