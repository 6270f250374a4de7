"""Made-up calls of one op, at one of a model's shapes.

Inputs repeat a few rows, so they are quick to make at any size, and the reference computes each row only once.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.tuning.menus import Case

PERIOD = 37
"""A prime, so that a row meets every place in a tile."""
_JUDGED_ROWS = 24


class StepLimits(NamedTuple):
    tokens: int
    sequences: int
    context: int
    graph_tokens: int = 0
    """The most tokens in a step that is replayed from a CUDA graph."""


@dataclass(frozen=True)
class OpCall:
    run: Callable[[], Tensor]
    """Calls nothing but the op, and may be repeated."""
    check: Callable[[Tensor, bool], None]
    """Raises Disagreement if a sample of the result differs from the reference. True says that inputs were rounded."""
    moved_bytes: float
    flops: float
    last_alone: Callable[[], Tensor] | None = None
    """Computes the last rows of the result with no batch beside them."""
    stored: Tensor | None = None
    """What the op writes besides its result."""


class Workload(ABC):
    """Its inputs are cached properties, so that it holds no memory until it is called, and none after `release`."""

    op: str

    def __init__(self, judge: Judge, sizes: Sequence[int], layers: int) -> None:
        self.sizes = sizes
        """Rising numbers of tokens."""
        self.layers = layers
        """About how often a step makes this call."""
        self._judge, self._ops = judge, judge.ops

    @abstractmethod
    def call(self, tokens: int) -> OpCall:
        """For any number up to the last of `sizes`."""

    def paths(self, case: Case) -> Collection[str]:
        """The paths that must be avoided for the default of that case to run no more."""
        return [self.op]

    def release(self) -> None:
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(self, name)

    def _repeated(self, rows: Tensor, count: int) -> Tensor:
        """Activations whose row t is rows[t % PERIOD]."""
        return self._judge.activation(rows)[torch.arange(count, device=self._ops.device) % PERIOD]


def ladder(steps: Sequence[int], limit: int) -> list[int]:
    return [*(step for step in steps if step < limit), limit]


def judged_rows(count: int) -> Tensor:
    """Spread evenly, with the first and the last."""
    return torch.linspace(0, count - 1, min(count, _JUDGED_ROWS)).round().long()
