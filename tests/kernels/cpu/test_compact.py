"""Compact weights must give the bits of plain ones, whatever their values."""

import pytest
import torch

from phalanx.kernels.cpu.compact import COMPACT_SETS, CompactWeight, pack_compact
from phalanx.kernels.cpu.ops import CpuOps
from tests.kernels.cpu.conftest import FASTEST, OTHERS

TOKENS = (*range(22), 33, 300)


@pytest.fixture(params=[FASTEST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def pair(request):
    """Ops that make weights compact, and ops that leave them plain."""
    return [CpuOps(torch.bfloat16, 3, instruction_set=request.param, compacts=each) for each in (True, False)]


def bits(x):
    return x.contiguous().view(torch.int32 if x.dtype == torch.float32 else torch.int16)


def from_bits(words):
    return words.to(torch.int16).view(torch.bfloat16)


def packed_both_ways(pair, matrix, bias=None):
    compact, plain = (ops.pack(matrix, bias) for ops in pair)
    assert isinstance(compact, CompactWeight) == (pair[0].instruction_set in COMPACT_SETS)
    assert not isinstance(plain, CompactWeight)
    return compact, plain


def assert_reads_back(ops, weight, matrix):
    rows = ops.embed(torch.arange(len(matrix), dtype=torch.int32), weight, 0)
    assert torch.equal(bits(rows), bits(matrix).int() << 16)


def with_exceptions(rows, columns):
    """Finite weights of any size, in the corners of panels, alone, and in a run that fills whole units."""
    matrix = torch.randn(rows, columns).bfloat16()
    odd = torch.randn(rows, columns) * 2.0 ** torch.randint(-140, -20, (rows, columns))
    chosen = torch.rand(rows, columns) < 3e-4
    chosen[:16, 8:16] = chosen[[0, 15, -1], 0] = chosen[[0, 15, -1], -1] = True
    return torch.where(chosen, odd.bfloat16(), matrix)


def test_every_16_bit_value_is_kept(pair):
    # Each panel has a few high bytes of its own, and takes some exceptions from the others.
    panels = torch.arange(-(2**15), 2**15).view(64, 1024).repeat(1, 4)
    words = panels.gather(1, torch.rand(panels.shape).argsort()).view(1024, 256)
    words.view(-1)[torch.randperm(words.numel())[:256]] = torch.arange(-128, 128) * 256 + torch.randint(256, (256,))
    matrix = from_bits(words)
    assert_reads_back(pair[0], packed_both_ways(pair, matrix)[0], matrix)


@pytest.mark.parametrize("seed", range(6))
def test_hostile_values_give_the_bits_of_plain_weights(pair, seed):
    torch.manual_seed(seed)
    columns = 32 * int(torch.randint(2, 70, ()))
    rows = 2**17 // columns + int(torch.randint(1, 40, ()))
    matrix = with_exceptions(rows, columns)
    hostile = from_bits(torch.tensor([0, 0x8000, 1, 0x807F, 0x7F7F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF]))
    # One in a row, since which of two NaNs a sum keeps is not defined.
    matrix[torch.randperm(rows)[:36], torch.randint(columns, (36,))] = hostile.repeat(4)
    compact, plain = packed_both_ways(pair, matrix)
    assert_reads_back(pair[0], compact, matrix)
    for tokens in (1, 4, 19):
        x = torch.randn(tokens, columns)
        assert torch.equal(bits(pair[0].linear(x, compact)), bits(pair[1].linear(x, plain)))


@pytest.mark.parametrize(("rows", "columns", "biased"), [(67, 2592, True), (240, 576, False)])
def test_every_tile_gives_the_bits_of_plain_weights(pair, rows, columns, biased):
    compact, plain = packed_both_ways(pair, with_exceptions(rows, columns), torch.randn(rows) if biased else None)
    x = torch.randn(max(TOKENS), columns)
    expected = pair[1].linear(x, plain)
    for tokens in TOKENS:
        assert torch.equal(pair[0].linear(x[:tokens], compact), expected[:tokens])


def test_fused_products_give_the_bits_of_plain_weights(pair):
    weights, x = packed_both_ways(pair, with_exceptions(160, 1088), torch.randn(160)), torch.randn(600, 1088)

    def results(fusion, weight, tokens):
        inputs = fusion.add_norm(None, x[:tokens], torch.ones(1088), 1e-5)
        fusion.gate(inputs, weight, "silu_gate", gated := fusion.operand(fusion.empty(tokens, 80), 80))
        return fusion.linear(inputs, weight), gated

    for tokens in (1, 3, 8, 16, 600):
        ours, theirs = (results(ops.fusion, weight, tokens) for ops, weight in zip(pair, weights, strict=True))
        assert all(map(torch.equal, ours, theirs))


def test_a_strided_matrix_gives_the_same_bytes_on_any_threads(pair):
    ops, source = pair[0], with_exceptions(520, 600)
    for view in (source[3:, 5:549], source[:512].T, source[::2, :576].float()):
        ops.set_threads(3)
        weight = packed_both_ways(pair, view)[0]
        assert_reads_back(ops, weight, view.bfloat16())
        ops.set_threads(1)
        assert torch.equal(ops.pack(view.contiguous()).data, weight.data)
    others = ops.embed(torch.tensor([99, 100 + weight.rows], dtype=torch.int32), weight, 100)
    assert not others.any()


def test_usual_weights_take_about_12_bits_and_others_stay_plain(pair):
    ops, usual = pair[0], torch.randn(256, 1024) * 0.02
    most_bits = {"avx512-bf16": 11.5, "avx512": 12.05, "avx2": 12.05}.get(ops.instruction_set, 16)
    for matrix in (usual, usual * (torch.rand(usual.shape) < 0.5), torch.zeros(usual.shape)):
        assert 8 * ops.pack(matrix).data.nbytes / matrix.numel() <= most_bits + (0.3 if (matrix == 0).any() else 0)
    noise = from_bits(torch.randint(2**16, usual.shape))
    for matrix in (noise, usual[:, :1008], usual[:64]):
        assert ops.pack(matrix).data.nbytes == 2 * matrix.numel()
    assert ops.pack_experts([(usual, None)] * 2, 2).weights[0].data.nbytes == 2 * usual.numel()


def test_a_flipped_bit_in_a_header_spoils_only_its_panel(pair):
    ops, x = pair[0], torch.randn(1, 512)
    weight = ops.pack(torch.randn(256, 512))
    expected = ops.linear(x, weight)
    for bit in range(8 * 32):
        weight.data.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert torch.equal(ops.linear(x, weight)[:, 16:], expected[:, 16:])
        weight.data.view(torch.uint8)[bit // 8] ^= 1 << bit % 8


@pytest.mark.parametrize("instruction_set", [name for name in (FASTEST, *OTHERS) if name in COMPACT_SETS])
def test_a_matrix_that_changes_while_it_is_packed_stays_within_its_memory(instruction_set):
    """A matrix may map a checkpoint that someone overwrites."""
    matrix = torch.zeros(256, 512, dtype=torch.bfloat16)
    room = torch.zeros(8 * matrix.numel(), dtype=torch.uint8)

    def memory(count, dtype):
        matrix.copy_(from_bits(torch.randint(2**16, matrix.shape)))
        return room[:count]

    data = pack_compact(CpuOps(torch.bfloat16, 1, instruction_set=instruction_set).stream, matrix, memory)
    assert not room[len(data) :].any()
