"""What the ops of a mixture of experts take and give. A *choice* is one of a token's K experts: row t * K + j."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

if TYPE_CHECKING:
    from phalanx.kernels.ops import Weight

Scoring = Literal["chosen", "all", "sigmoid"]
"""A choice's weight is the softmax of its logit among the chosen or among all, or else its sigmoid."""
SCORINGS: tuple[Scoring, ...] = ("chosen", "all", "sigmoid")


@dataclass(frozen=True)
class Experts:
    """Matrices of one shape and coding."""

    weights: "Sequence[Weight]"
    addresses: Tensor
    """int64 [E, parts] on the device: where each one's tensors are, in the back end's order, or 0 for one it lacks."""


def address_table(rows: Sequence[Sequence[Tensor | None]], device: torch.device) -> Tensor:
    addresses = [[0 if part is None else part.data_ptr() for part in parts] for parts in rows]
    return torch.tensor(addresses, dtype=torch.int64, device=device)


@dataclass(frozen=True)
class BiasedScoring:
    """Experts are chosen by the sigmoid of their logit plus a bias, and weighted by the sigmoid alone."""

    bias: Tensor  # float32 [E]
    groups: int
    kept_groups: int
    """Only the best groups of consecutive experts are chosen from. A group scores the sum of its two best."""
    renormalises: bool
    """Whether a token's weights are divided by their sum plus 1e-20, before the factor multiplies them."""
    factor: float


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # int32 [T, K], by falling score, and among equals by id
    weights: Tensor  # float32 [T, K]
    order: Tensor  # int32 [T * K], the choices by expert
    starts: Tensor  # int32 [E + 1], where each expert's choices start in `order`


def sort_choices(experts: Tensor, weights: Tensor, count: int) -> Routing:
    """Never waits for the device, so that a CUDA graph can record the call."""
    ranked, order = experts.flatten().sort(stable=True)
    bounds = torch.arange(count + 1, dtype=torch.int32, device=experts.device)
    return Routing(experts, weights, order.int(), torch.searchsorted(ranked, bounds, out_int32=True))
