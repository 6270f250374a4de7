"""Workloads of the matrix products. Those with weights use the model's own."""

from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.checks.subject import ExpertSpecimens, Specimen
from phalanx.kernels.experts import Routing, sort_choices
from phalanx.kernels.latent import HeadMatrices
from phalanx.kernels.ops import Weight
from phalanx.kernels.tuning.menus import Case
from phalanx.kernels.tuning.workload import PERIOD, OpCall, Workload, judged_rows

_FP8_SLACK = 0.06
"""The inputs survive rounding to E4M3, but some cards keep fewer bits of a sum of FP8 products."""
_HEAD_KINDS = 3
_SKEW = 0.5
"""The spread of experts' popularity, against a token's own preferences. The busiest get a few times their share."""
_STEERED_EVERY = 16


def _bytes_of(weight: Weight) -> int:
    return sum(part.nbytes for part in vars(weight).values() if isinstance(part, Tensor))


def _compare(judge: Judge, actual: Tensor, expected: Tensor, scale: Tensor, rounds_inputs: bool) -> None:
    judge.compare(actual, expected, scale, slack=_FP8_SLACK * rounds_inputs)


class LinearWorkload(Workload):
    op = "linear"

    def __init__(self, judge: Judge, sizes: Sequence[int], layers: int, specimen: Specimen) -> None:
        super().__init__(judge, sizes, layers)
        self._specimen = specimen

    @cached_property
    def _rows(self) -> Tensor:
        return self._judge.product_input(PERIOD, self._specimen.weight.columns)

    @cached_property
    def _x(self) -> Tensor:
        return self._repeated(self._rows, self.sizes[-1])

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        return self._specimen.product(self._rows, self._ops.dtype)

    def paths(self, case: Case) -> Collection[str]:
        return list(self._ops.product_paths(self._specimen.weight))

    def call(self, tokens: int) -> OpCall:
        ops, weight, x = self._ops, self._specimen.weight, self._x[:tokens]

        def check(result: Tensor, rounds_inputs: bool) -> None:
            (expected, scale), rows = self._expected, judged_rows(tokens)
            actual = result[rows.to(ops.device)][:, self._specimen.rows.to(ops.device)]
            _compare(self._judge, actual, expected[rows % PERIOD], scale, rounds_inputs)

        return OpCall(
            run=lambda: ops.linear(x, weight),
            check=check,
            moved_bytes=_bytes_of(weight) + tokens * (weight.rows + weight.columns) * x.itemsize,
            flops=2 * tokens * weight.rows * weight.columns,
            last_alone=lambda: ops.linear(x[-1:].clone(), weight),
        )


class RouterWorkload(Workload):
    op = "float_linear"

    def __init__(self, judge: Judge, sizes: Sequence[int], layers: int, rows: int, columns: int) -> None:
        super().__init__(judge, sizes, layers)
        self._shape = rows, columns

    @cached_property
    def _inputs(self) -> tuple[Tensor, Tensor]:
        return self._judge.random(PERIOD, self._shape[1]), torch.randn(self._shape, generator=self._judge.generator)

    def call(self, tokens: int) -> OpCall:
        ops, (rows, matrix) = self._ops, self._inputs
        x, held = self._repeated(rows, tokens), matrix.to(ops.device)

        def check(result: Tensor, rounds_inputs: bool) -> None:
            judged = judged_rows(tokens)
            expected = rows[judged % PERIOD] @ matrix.T
            self._judge.compare(result[judged.to(ops.device)], expected, matrix.norm(dim=1), torch.float32)

        return OpCall(
            run=lambda: ops.float_linear(x, held),
            check=check,
            moved_bytes=held.nbytes + x.nbytes + 4 * tokens * len(held),
            flops=2 * tokens * held.numel(),
            last_alone=lambda: ops.float_linear(x[-1:].clone(), held),
        )


class ExpertWorkload(Workload):
    op = "expert_linear"

    def __init__(
        self, judge: Judge, sizes: Sequence[int], layers: int, specimens: ExpertSpecimens, choices: int, is_up: bool
    ) -> None:
        """With `is_up` a token's choices share one input."""
        super().__init__(judge, sizes, layers)
        self._specimens, self._choices, self._inputs_each = specimens, choices, 1 if is_up else choices
        self._first, self._count = specimens.experts.weights[0], len(specimens.experts.weights)

    @cached_property
    def _rows(self) -> Tensor:
        return self._judge.product_input(PERIOD, self._first.columns)

    @cached_property
    def _x(self) -> Tensor:
        return self._repeated(self._rows, self.sizes[-1] * self._inputs_each)

    @cached_property
    def _chosen(self) -> Tensor:
        """Some tokens, the first among them, are steered to an expert that has a specimen, so that it can be judged."""
        generator, ids = torch.Generator().manual_seed(0), torch.tensor(list(self._specimens.by_id))
        scores = torch.randn(self.sizes[-1], self._count, generator=generator)
        scores += _SKEW * torch.randn(self._count, generator=generator)
        steered = torch.arange(0, len(scores), _STEERED_EVERY)
        scores[steered, ids[torch.arange(len(steered)) % len(ids)]] = torch.inf
        return scores.topk(self._choices).indices.int()

    @cached_property
    def _expected(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {expert: each.product(self._rows, self._ops.dtype) for expert, each in self._specimens.by_id.items()}

    def _routing(self, chosen: Tensor) -> Routing:
        chosen = chosen.to(self._ops.device, copy=True)
        return sort_choices(chosen, torch.ones_like(chosen, dtype=torch.float32), self._count)

    def call(self, tokens: int) -> OpCall:
        ops, experts, first, chosen = self._ops, self._specimens.experts, self._first, self._chosen[:tokens]
        x, routing = self._x[: tokens * self._inputs_each], self._routing(chosen)

        def check(result: Tensor, rounds_inputs: bool) -> None:
            for expert, (expected, scale) in self._expected.items():
                if len(own := (chosen.flatten() == expert).nonzero()[:, 0]):
                    own, columns = own[judged_rows(len(own))], self._specimens.by_id[expert].rows
                    actual = result[own.to(ops.device)][:, columns.to(ops.device)]
                    inputs = own * self._inputs_each // self._choices % PERIOD
                    _compare(self._judge, actual, expected[inputs], scale, rounds_inputs)

        return OpCall(
            run=lambda: ops.expert_linear(x, experts, routing),
            check=check,
            moved_bytes=len(chosen.unique()) * _bytes_of(first) + x.nbytes + chosen.numel() * first.rows * x.itemsize,
            flops=2 * chosen.numel() * first.rows * first.columns,
            last_alone=lambda: ops.expert_linear(x[-self._inputs_each :].clone(), experts, self._routing(chosen[-1:])),
        )


class HeadWorkload(Workload):
    op = "head_linear"

    def __init__(
        self, judge: Judge, sizes: Sequence[int], layers: int, shape: tuple[int, int, int], copied: int
    ) -> None:
        """`shape` has the heads, and each matrix's rows and columns."""
        super().__init__(judge, sizes, layers)
        self._shape, self._copied = shape, copied

    @cached_property
    def _matrices(self) -> Tensor:
        heads, rows, columns = self._shape
        kinds: Tensor = (self._judge.random(_HEAD_KINDS, rows, columns) / columns**0.5).to(self._ops.dtype)
        return kinds[torch.arange(heads) % _HEAD_KINDS]

    @cached_property
    def _packed(self) -> HeadMatrices:
        return self._ops.pack_heads(self._matrices)

    @cached_property
    def _rows(self) -> Tensor:
        heads, _, columns = self._shape
        return self._judge.random(PERIOD, heads * (columns + self._copied))

    @cached_property
    def _expected(self) -> Tensor:
        reference = self._judge.reference
        return reference.head_linear(self._rows, reference.pack_heads(self._matrices))

    @cached_property
    def _x(self) -> Tensor:
        return self._repeated(self._rows, self.sizes[-1])

    def call(self, tokens: int) -> OpCall:
        ops, packed, x, (heads, rows, columns) = self._ops, self._packed, self._x[:tokens], self._shape

        def check(result: Tensor, rounds_inputs: bool) -> None:
            judged = judged_rows(tokens)
            self._judge.compare(result[judged.to(ops.device)], self._expected[judged % PERIOD])

        return OpCall(
            run=lambda: ops.head_linear(x, packed),
            check=check,
            moved_bytes=packed.data.nbytes + x.nbytes + tokens * heads * (rows + self._copied) * x.itemsize,
            flops=2 * tokens * heads * rows * columns,
            last_alone=lambda: ops.head_linear(x[-1:].clone(), packed),
        )
