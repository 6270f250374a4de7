"""Trials of the ops for LoRA adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.low_rank import LowRankBank, LowRankShape, LowRankTerm, even, new_banks
from phalanx.kernels.ops import Fusion, Ops, Weight

_RANKS = (18, 3)
_SLOTS = (1, -1, 0, 1, *[0] * 14, -1)
"""Lone tokens, and a run of one slot that crosses a tile."""


def made_up_banks(judge: Judge, shape: LowRankShape, ranks: Sequence[int]) -> tuple[LowRankBank, LowRankBank]:
    """The same adapters on the back end and on the reference, with a slot for each rank."""
    both: tuple[Ops, Ops] = judge.ops, judge.reference
    banks = [new_banks([shape], len(ranks), max(ranks), ops.low_rank_memory)[0][0] for ops in both]
    for slot, rank in enumerate(ranks):
        for index, part in enumerate(part for part, rows in enumerate(shape.parts) if rows):
            a, b = judge.random(rank, shape.columns) / 16, judge.random(shape.parts[part], rank)
            scale = 16 / (shape.columns * rank) ** 0.5 * (1 + part / 4)
            for ops, bank in zip(both, banks, strict=True):
                ops.store_low_rank(bank, slot, part, index * even(rank), a, b, scale)
    return banks[0], banks[1]


def product(judge: Judge, shape: LowRankShape) -> None:
    ops, (bank, plain) = judge.ops, made_up_banks(judge, shape, _RANKS)
    for slots in (_slots(1), _slots(len(_SLOTS))):
        x, expected = judge.random(len(slots), shape.columns), judge.random(len(slots), sum(shape.parts))
        actual = judge.activation(expected)
        ops.add_low_rank(judge.activation(x), LowRankTerm(bank, slots.to(ops.device)), actual)
        judge.reference.add_low_rank(x, LowRankTerm(plain, slots), expected)
        judge.compare(actual, expected, dtype=ops.dtype)
        if not torch.equal(actual.cpu().float()[slots < 0], expected[slots < 0]):
            raise Disagreement("it changed a row that has no adapter")


def fused(judge: Judge, fusion: Fusion, weight: Weight, shape: LowRankShape, subject: Subject) -> None:
    """Against the separate ops, which have passed their own trials."""
    ops, op, width = judge.ops, subject.activation[0], weight.rows // 2
    term = LowRankTerm(made_up_banks(judge, shape, _RANKS)[0], _slots(len(_SLOTS)))
    norm = judge.activation(judge.random(len(_SLOTS), weight.columns)), ops.vector(judge.random(weight.columns))
    operand, x = fusion.add_norm(None, *norm, subject.norm_eps), ops.add_norm(None, *norm, subject.norm_eps)
    ops.add_low_rank(x, term, expected := ops.linear(x, weight))
    judge.compare(fusion.linear(operand, weight, None, term), expected)
    is_aligned = all(map(fusion.is_aligned, (width, *shape.parts)))
    if weight.rows in subject.up_widths and fusion.has_gate(op) and is_aligned:
        out = fusion.operand(fusion.empty(len(x), fusion.operand_words(width)), width)
        fusion.gate(operand, weight, op, out, term)
        judge.compare(out, getattr(ops, op)(expected), dtype=out.dtype)


def _slots(tokens: int) -> Tensor:
    return torch.tensor(_SLOTS[:tokens], dtype=torch.int32)
