"""The parts of a decoder's layer. A block takes a normed input, and gives every rank the whole of its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.ops import KVCache, Layout, Ops, Weight
from phalanx.shard.collectives.group import Group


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


Norm = RmsNorm | LayerNorm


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
        attended = []
        for run, cache in zip(self.runs, caches, strict=True):
            qkv = ops.linear(x, run.qkv)
            if run.head_norm:
                ops.norm_heads(qkv, run.head_norm.weight, cache.head_size, run.head_norm.eps)
            ops.rope_store(qkv, cos_sin, cache, layout)
            attended.append(ops.attention(qkv, cache, layout, self.scale, self.window))
        return self.out.forward(ops, attended, group)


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
    mlp: Mlp
