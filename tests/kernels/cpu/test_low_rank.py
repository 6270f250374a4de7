import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.low_rank import LowRankShape, LowRankTerm
from tests.kernels.low_rank_cases import RANKS, SHAPE, added, expected_sum, filled_bank, random_adapters

SLOTS = [1, -1, 3, 0, 2, 1, *[3] * 11, 0, -1, 1]


def inputs(shape=SHAPE):
    return torch.randn(len(SLOTS), shape.columns), torch.randn(len(SLOTS), sum(shape.parts))


@pytest.mark.parametrize("shape", [SHAPE, SHAPE._replace(columns=33)], ids=["even", "odd"])
def test_each_row_gets_its_own_adapter_with_the_bits_that_it_has_alone(ops, rounds_inputs, shape):
    adapters, (x, base) = random_adapters(shape), inputs(shape)
    out = added(ops, bank := filled_bank(ops, adapters, shape), SLOTS, x, base)
    torch.testing.assert_close(
        out, expected_sum(adapters, SLOTS, x, base), rtol=0, atol=0.04 if rounds_inputs else 1e-4
    )
    many = added(ops, bank, 3 * SLOTS, x.repeat(3, 1), base.repeat(3, 1))
    assert torch.equal(many, out.repeat(3, 1))
    plain = [row for row, slot in enumerate(SLOTS) if slot < 0 or not any(RANKS[slot])]
    assert torch.equal(out[plain], base[plain])
    other = filled_bank(ops, adapters[::-1], shape, max_rank=33)
    for row in (0, 2, 3, 16):
        alone = x[row : row + 1], base[row : row + 1]
        assert torch.equal(added(ops, bank, [SLOTS[row]], *alone)[0], out[row])
        assert torch.equal(added(ops, other, [3 - SLOTS[row]], *alone)[0], out[row])


def test_the_safe_path_agrees():
    ops, adapters, (x, base) = CpuOps(torch.bfloat16, 1, avoided=["add_low_rank"]), random_adapters(), inputs()
    out = added(ops, filled_bank(ops, adapters), SLOTS, x, base)
    torch.testing.assert_close(out, expected_sum(adapters, SLOTS, x, base))


@pytest.mark.parametrize(
    ("parts", "ranks"),
    [((256, 256), (8, 3)), ((256, 256), (0, 0)), ((48, 7), (0, 20)), ((7, 48), (2, 2))],
    ids=["compact", "left alone", "a short last panel", "parts within panels"],
)
def test_fused_ops_give_the_same_bits(ops, parts, ranks):
    shape, fusion, rows = LowRankShape(256, parts), ops.fusion, sum(parts)
    bank = filled_bank(ops, random_adapters(shape, [ranks] * 4), shape)
    weight = ops.pack(torch.randn(rows, 256) / 16, torch.randn(rows))
    for slots in (SLOTS, SLOTS[:1], 3 * SLOTS):
        term = LowRankTerm(bank, torch.tensor(slots, dtype=torch.int32))
        norm = torch.randn(len(slots), 256), torch.ones(256), 1e-5
        x, operand = ops.add_norm(None, *norm), fusion.add_norm(None, *norm)
        ops.add_low_rank(x, term, expected := ops.linear(x, weight))
        assert torch.equal(fusion.linear(operand, weight, torch.zeros(len(x), rows + 18)[:, 16:-2], term), expected)
        for op in ("silu_gate", "gelu_gate") if rows == 512 else ():
            fusion.gate(operand, weight, op, gated := fusion.operand(fusion.empty(len(x), 272), 256), term)
            assert torch.equal(gated, getattr(ops, op)(expected).to(gated.dtype))


def test_a_recording_follows_the_slots_and_their_ranks():
    ops, adapters, (x, base) = CpuOps(torch.float32, 2), random_adapters(), inputs()
    bank, slots, out = filled_bank(ops, adapters), torch.full([len(SLOTS)], -1, dtype=torch.int32), base.clone()
    replay = ops.capture(lambda: [ops.add_low_rank(x, LowRankTerm(bank, slots), out), out][1])
    assert torch.equal(replay(), base)
    slots.copy_(torch.tensor(SLOTS))
    adapters[2][1] = adapters[1][1]
    ops.store_low_rank(bank, 2, 1, 0, *adapters[2][1])
    torch.testing.assert_close(replay(), expected_sum(adapters, SLOTS, x, base))


def test_refuses_what_does_not_fit():
    ops, adapters, (x, base) = CpuOps(torch.float32, 1), random_adapters(), inputs()
    bank, (a, b, _) = filled_bank(ops, adapters), adapters[3][0]
    for first, *matrices in [(0, a, b[1:]), (42, a, b), (0, torch.cat([a, a]), torch.cat([b, b], 1))]:
        with pytest.raises(ValueError, match="do not fit"):
            ops.store_low_rank(bank, 0, 0, first, *matrices, 1)
    for wrong in [(SLOTS[1:], x, base), (SLOTS, x[:, 1:], base), (SLOTS, x, base[:, 1:])]:
        with pytest.raises(ValueError, match="must be a contiguous"):
            added(ops, bank, *wrong)
