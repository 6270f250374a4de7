"""A mixture of experts. Each expert is split like a dense MLP, so load is even and any shard count works."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.experts import BiasedScoring, Experts, Routing, Scoring
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.blocks import Activation, Mlp, Projection
from phalanx.shard.models.context import StepContext


@dataclass(frozen=True)
class Router:
    weight: Weight
    choices: int
    scoring: Scoring

    def forward(self, ops: Ops, x: Tensor) -> Routing:
        return ops.route(ops.linear(x, self.weight), self.choices, self.scoring)


@dataclass(frozen=True)
class BiasedRouter:
    matrix: Tensor  # float32 [experts, hidden size]
    choices: int
    scoring: BiasedScoring

    def forward(self, ops: Ops, x: Tensor) -> Routing:
        return ops.route_biased(ops.float_linear(x, self.matrix), self.choices, self.scoring)


@dataclass(frozen=True)
class Bank:
    """This rank's slice of some experts."""

    up: Experts
    activate: Activation
    down: Experts
    widths: tuple[Sequence[int], Sequence[int]] | None
    """As in `GatheredProjection`, or None if the ranks add their terms."""

    def term(self, ops: Ops, x: Tensor, routing: Routing, group: Group) -> Tensor:
        """This rank's part of the output, for `join`. The terms of several banks can be added first."""
        x = self.activate(ops, ops.expert_linear(x, self.up, routing))
        x = group.all_gather([x], self.widths[0]) if self.widths else x
        return ops.mix_experts(ops.expert_linear(x, self.down, routing), routing)

    def join(self, term: Tensor, group: Group) -> Tensor:
        return group.all_gather([term], self.widths[1]) if self.widths else group.all_reduce(term)


@dataclass(frozen=True)
class RoutedExperts:
    router: Router | BiasedRouter
    bank: Bank

    def term(self, x: Tensor, context: StepContext) -> Tensor:
        return self.bank.term(context.ops, x, self.router.forward(context.ops, x), context.group)

    def join(self, term: Tensor, group: Group) -> Tensor:
        return self.bank.join(term, group)


@dataclass(frozen=True)
class LatentExperts(RoutedExperts):
    """Experts that work in a narrower space. The router still reads the whole hidden state."""

    narrow: Weight
    """It is small, so every rank holds it whole and saves an exchange."""
    widen: Projection
    """It takes the bank's terms as they are: a matrix times a sum is the sum of its products with the terms."""

    def term(self, x: Tensor, context: StepContext) -> Tensor:
        ops = context.ops
        term = self.bank.term(ops, context.linear(x, self.narrow), self.router.forward(ops, x), context.group)
        return self.widen.term([term], context)

    def join(self, term: Tensor, group: Group) -> Tensor:
        return self.widen.join(term, group)


@dataclass(frozen=True)
class Mixture:
    routed: RoutedExperts
    shared: RoutedExperts | Mlp | None
    """An expert that every token uses. If it has a gate, it is a bank whose only expert is always chosen."""

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        total = self.routed.term(x, context)
        if self.shared:
            context.ops.add(self.shared.term(x, context), total)
        return self.routed.join(total, context.group)
