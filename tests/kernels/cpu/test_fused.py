"""Fused ops give the bits of the separate ops, and write nothing beside their own columns."""

import pytest
import torch

from phalanx.kernels.cpu import pacing
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.ops import PLAIN
from phalanx.kernels.tuning.menus import Candidate
from tests.kernels.cases import make_layout, random_tables, rope_table


def middle_of_operand(fusion, tokens, width):
    whole = fusion.operand(torch.zeros(tokens, fusion.operand_words(width + 32)), width + 32)
    return whole[:, 16:-16], whole


def assert_is_only(part, whole, expected):
    assert torch.equal(part, expected.to(part.dtype))
    assert not whole[:, :16].any() and not whole[:, -16:].any()


@pytest.mark.parametrize(("op", "has_bias"), [("silu_gate", False), ("gelu_gate", True)])
def test_a_norm_a_gate_and_a_product(ops, op, has_bias):
    fusion, columns, width = ops.fusion, 48, 112
    up = ops.pack(torch.randn(2 * width, columns) / 7, torch.randn(2 * width) if has_bias else None)
    down, gain = ops.pack(torch.randn(21, width), torch.randn(21) if has_bias else None), torch.randn(columns)
    for tokens in (0, 1, 2, 15, 600):
        x, residual = torch.randn(2, tokens, columns)
        expected_sum = residual.clone()
        gated = getattr(ops, op)(ops.linear(ops.add_norm(x, expected_sum, gain, 1e-5), up))
        part, whole = middle_of_operand(fusion, tokens, width)
        fusion.gate(fusion.add_norm(x, residual, gain, 1e-5), up, op, part)
        assert_is_only(part, whole, gated)
        out = torch.zeros(tokens, 21 + 32)
        assert_is_only(fusion.linear(part, down, out[:, 16:-16]), out, ops.linear(gated, down))
        assert torch.equal(residual, expected_sum)


def test_attention(cached_ops):
    ops, lengths = cached_ops, [270, 1, 19]
    tables, num_blocks = random_tables(lengths)
    cache, layout = ops.new_cache(num_blocks, 2, 32), make_layout([(0, length) for length in lengths], tables)
    ops.rope_store(qkv := torch.randn(sum(lengths), 10 * 32), rope_table(270, 32), cache, layout)
    part, whole = middle_of_operand(ops.fusion, len(qkv), 6 * 32)
    ops.fusion.attention(qkv, cache, layout, 0.2, 0, PLAIN, part)
    assert_is_only(part, whole, ops.attention(qkv, cache, layout, 0.2))


def test_wrong_shapes_are_refused(float_ops):
    fusion, x = float_ops.fusion, torch.zeros(2, 32)
    with pytest.raises(ValueError, match="out must be"):
        fusion.linear(x, float_ops.pack(torch.zeros(32, 32)), torch.zeros(2, 16))
    with pytest.raises(ValueError, match="20 columns cannot"):
        fusion.gate(x, float_ops.pack(torch.zeros(40, 32)), "silu_gate", torch.zeros(2, 20))
    with pytest.raises(ValueError, match="cannot multiply an operand"):
        fusion.linear(x[:, :30], float_ops.pack(torch.zeros(32, 30)))


def test_a_tuned_candidate_need_not_be_a_pacing(monkeypatch):
    def candidates(product, op, weight):
        return [Candidate("other", lambda x, weight: product(x, weight, None), invariant=True)]

    monkeypatch.setattr(pacing, "candidates", candidates)
    ops, x = CpuOps(torch.float32, 1), torch.randn(2, 32)
    assert torch.equal(ops.fusion.linear(x, weight := ops.pack(torch.randn(16, 32))), ops.linear(x, weight))
