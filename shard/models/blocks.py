"""The parts of a decoder's layer. A block takes a normed input, and gives every rank the whole of its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.ops import KVCache, Layout, Ops, Softening, Weight, WideNorm
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.mixture import Mixture


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    eps: float

    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_layer_norm(x, residual, self.weight, self.bias, self.eps)


class NoNorm:
    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        if x is not None:
            ops.add(x, residual)
        return residual


Norm = RmsNorm | LayerNorm | NoNorm


@dataclass(frozen=True)
class ReducedProjection:
    """Each rank holds the columns for its own inputs, and the ranks add their terms. The bits depend on how many."""

    weights: Sequence[Weight]
    """One for each part of the input."""

    def forward(self, ops: Ops, parts: Sequence[Tensor], group: Group) -> Tensor:
        total, *terms = (ops.linear(part, weight) for part, weight in zip(parts, self.weights, strict=True))
        for term in terms:
            ops.add(term, total)
        return group.all_reduce(total)


@dataclass(frozen=True)
class GatheredProjection:
    """Each rank holds whole rows, and gets every rank's inputs. So each output is summed just as on one shard."""

    weight: Weight
    inputs: Sequence[int]
    outputs: Sequence[int]
    """Each rank's width, before and after."""

    def forward(self, ops: Ops, parts: Sequence[Tensor], group: Group) -> Tensor:
        # A rank that only repeats another's head has nothing to give.
        whole = group.all_gather(parts if self.inputs[group.rank] else [parts[0][:, :0]], self.inputs)
        return group.all_gather([ops.linear(whole, self.weight)], self.outputs)


Projection = ReducedProjection | GatheredProjection
"""A block's last matrix, whose inputs are spread over the ranks."""


@dataclass(frozen=True)
class HeadRun:
    """The weights of consecutive heads, in which every KV head serves as many query heads."""

    qkv: Weight
    head_norm: RmsNorm | None
    softening: Softening
    wide_norm: WideNorm | None
    own_heads: Tensor | None
    """For a wide norm: the place here of each of the model's query and key heads, or -1 if another run counts it."""


@dataclass(frozen=True)
class Attention:
    runs: Sequence[HeadRun]
    out: Projection
    scale: float
    window: int

    def forward(
        self, ops: Ops, x: Tensor, layout: Layout, cos_sin: Tensor, caches: Sequence[KVCache], group: Group
    ) -> Tensor:
        """There is a cache for each run."""
        projected, attended = [ops.linear(x, run.qkv) for run in self.runs], []
        if self.runs[0].wide_norm:
            self._norm_across(ops, projected, group)
        for run, qkv, cache in zip(self.runs, projected, caches, strict=True):
            if run.head_norm:
                ops.norm_heads(qkv, run.head_norm.weight, cache.head_size, run.head_norm.eps)
            ops.rope_store(qkv, cos_sin, cache, layout)
            attended.append(ops.attention(qkv, cache, layout, self.scale, self.window, run.softening))
        return self.out.forward(ops, attended, group)

    def _norm_across(self, ops: Ops, projected: Sequence[Tensor], group: Group) -> None:
        """Each head is counted by one run of one rank, so these sums are exact: all terms but one are zero."""
        runs = [
            (run.wide_norm, run.own_heads, qkv)
            for run, qkv in zip(self.runs, projected, strict=True)
            if run.wide_norm and run.own_heads is not None
        ]
        squares, *terms = (ops.head_squares(qkv, own, norm.head_size) for norm, own, qkv in runs)
        for term in terms:
            ops.add(term, squares)
        squares = group.all_reduce(squares)
        for norm, _, qkv in runs:
            ops.norm_across(qkv, norm, squares)


@dataclass(frozen=True)
class Mlp:
    up: Weight
    activate: Callable[[Tensor], Tensor]
    down: Projection

    def forward(self, ops: Ops, x: Tensor, group: Group) -> Tensor:
        return self.down.forward(ops, [self.activate(ops.linear(x, self.up))], group)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | Mixture
    after_norms: Sequence[Norm]
    """None, or those of the attention's output and of the MLP's."""
