"""The workload of LoRA adapters."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.checks.low_rank import made_up_banks
from phalanx.kernels.low_rank import LowRankBank, LowRankShape, LowRankTerm
from phalanx.kernels.tuning.workload import PERIOD, OpCall, Workload, judged_rows

_RANK, _ADAPTERS = 16, 4
_DECODES = 32
"""The first tokens take turns at the adapters, and the rest are one prompt."""


class LowRankWorkload(Workload):
    op = "add_low_rank"

    def __init__(self, judge: Judge, sizes: Sequence[int], layers: int, shape: LowRankShape) -> None:
        super().__init__(judge, sizes, layers)
        self._shape = shape

    @cached_property
    def _banks(self) -> tuple[LowRankBank, LowRankBank]:
        return made_up_banks(self._judge, self._shape, [_RANK] * _ADAPTERS)

    @cached_property
    def _rows(self) -> Tensor:
        return self._judge.random(PERIOD, self._shape.columns)

    def call(self, tokens: int) -> OpCall:
        ops, (bank, plain), rows = self._ops, self._banks, sum(self._shape.parts)
        slots = torch.arange(tokens, dtype=torch.int32).clamp(max=_DECODES) % _ADAPTERS
        x, placed = self._repeated(self._rows, tokens), slots.to(ops.device)

        def run(first: int) -> Tensor:
            # The op adds in place, so each call needs zeros of its own. They cost every candidate the same.
            ops.add_low_rank(x[first:], LowRankTerm(bank, placed[first:]), out := x.new_zeros(tokens - first, rows))
            return out

        def check(result: Tensor, rounds_inputs: bool) -> None:
            expected = torch.zeros(len(judged := judged_rows(tokens)), rows)
            self._judge.reference.add_low_rank(self._rows[judged % PERIOD], LowRankTerm(plain, slots[judged]), expected)
            self._judge.compare(result[judged.to(ops.device)], expected, dtype=ops.dtype)

        weights = self._shape.elements(_RANK)
        return OpCall(
            run=lambda: run(0),
            check=check,
            moved_bytes=x.nbytes + (min(tokens, _ADAPTERS) * weights + 3 * tokens * rows) * x.itemsize,
            flops=2 * tokens * weights,
            last_alone=lambda: run(tokens - 1),
        )
