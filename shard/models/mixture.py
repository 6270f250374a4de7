"""A mixture of experts. Each expert is split like a dense MLP, so load is even and any shard count works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.experts import Experts, Routing, Scoring
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.context import StepContext


@dataclass(frozen=True)
class Router:
    weight: Weight
    choices: int
    scoring: Scoring

    def forward(self, ops: Ops, x: Tensor) -> Routing:
        return ops.route(ops.linear(x, self.weight), self.choices, self.scoring)


@dataclass(frozen=True)
class Bank:
    """This rank's slice of some experts."""

    up: Experts
    activate: Callable[[Tensor], Tensor]
    down: Experts
    widths: tuple[Sequence[int], Sequence[int]] | None
    """As in `GatheredProjection`, or None if the ranks add their terms."""

    def term(self, ops: Ops, x: Tensor, routing: Routing, group: Group) -> Tensor:
        """This rank's part of the output, for `join`. The terms of several banks can be added first."""
        x = self.activate(ops.expert_linear(x, self.up, routing))
        x = group.all_gather([x], self.widths[0]) if self.widths else x
        return ops.mix_experts(ops.expert_linear(x, self.down, routing), routing)

    def join(self, term: Tensor, group: Group) -> Tensor:
        return group.all_gather([term], self.widths[1]) if self.widths else group.all_reduce(term)


@dataclass(frozen=True)
class Mixture:
    banks: Sequence[tuple[Router, Bank]]
    """A shared expert is a second bank, whose only expert is always chosen."""

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, group = context.ops, context.group
        total, *terms = (bank.term(ops, x, router.forward(ops, x), group) for router, bank in self.banks)
        for term in terms:
            ops.add(term, total)
        return self.banks[0][1].join(total, group)
