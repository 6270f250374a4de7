"""Workloads of the recurrences. No sequence stores over its source, so a call can be repeated."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.recurrent import DeltaRule, SelectiveScan, StateHeads, StateLayout
from phalanx.kernels.tuning.workload import PERIOD, OpCall, Workload

_STATES_BYTES = 256 << 20


def most_decodes(heads: StateHeads) -> int:
    """A larger batch has the same work for each sequence, and would only take memory."""
    return max(_STATES_BYTES // (4 * heads.count * heads.key_size * heads.value_size), 1)


def _layout(sequences: int, length: int) -> StateLayout:
    """Each sequence reads one of the first half of the states, and stores its last row in the second half."""
    sources = torch.arange(sequences, dtype=torch.int32)
    stores = torch.full((sequences, length), -1, dtype=torch.int32)
    stores[:, -1] = sources + sequences
    return StateLayout(length * torch.arange(sequences + 1, dtype=torch.int32), sources, stores.flatten())


class ScanWorkload(Workload):
    """A step is decodes, or else one sequence's chunk. The reference is slow, so it computes only the first rows."""

    def __init__(
        self, judge: Judge, sizes: Sequence[int], layers: int, op: str, heads: StateHeads, eps: float, is_decode: bool
    ) -> None:
        super().__init__(judge, sizes, layers)
        self.op, self._heads, self._is_decode = op, heads, is_decode
        # The rates are slow enough for a wrong state to show many tokens later.
        common = heads, 0.1 * judge.random(heads.count).exp(), judge.random(heads.count)
        self._rule: DeltaRule | SelectiveScan = (
            DeltaRule(*common, judge.random(heads.value_size), eps)
            if op == "delta_rule"
            else SelectiveScan(*common, judge.random(heads.count), (0.2, 2.0))
        )

    @cached_property
    def _rows(self) -> list[Tensor]:
        heads, scalars = self._heads, 2 if self.op == "delta_rule" else 1
        widths = heads.channels, heads.channels + heads.count * (heads.value_size + scalars)
        return [self._judge.random(PERIOD, width) for width in widths]

    @cached_property
    def _source(self) -> Tensor:
        return self._judge.random(1, self._heads.count, self._heads.key_size, self._heads.value_size)

    @cached_property
    def _expected(self) -> Tensor:
        length = 1 if self._is_decode else PERIOD
        inputs, states = (rows[:length] for rows in self._rows), self._source.repeat(2, 1, 1, 1)
        expected: Tensor = getattr(self._judge.reference, self.op)(*inputs, self._rule, states, _layout(1, length))
        return expected

    def call(self, tokens: int) -> OpCall:
        judge, run, rule = self._judge, getattr(self._ops, self.op), self._judge.moved(self._rule)
        sequences, length = (tokens, 1) if self._is_decode else (1, tokens)
        inputs, layout = [self._repeated(rows, tokens) for rows in self._rows], judge.moved(_layout(sequences, length))
        states = self._source.to(self._ops.device).repeat(2 * sequences, 1, 1, 1)

        def last_alone() -> Tensor:
            own = (rows[-1:].clone() for rows in inputs)
            result: Tensor = run(*own, rule, states[:1].repeat(2, 1, 1, 1), judge.moved(_layout(1, 1)))
            return result

        judged, state_size = min(length, PERIOD), self._source.numel()
        return OpCall(
            run=lambda: run(*inputs, rule, states, layout),
            check=lambda result, _: judge.compare(result[:judged], self._expected[:judged]),
            moved_bytes=states.nbytes + sum(rows.nbytes for rows in inputs),
            flops=tokens * state_size * (7 if self.op == "delta_rule" else 5),
            last_alone=last_alone if self._is_decode else None,
            stored=states[sequences:],
        )
