"""The parts of a decoder's layer. A block takes a normed input, and gives this rank's term of a sum over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.ops import KVCache, Layout, Ops, Weight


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
class HeadRun:
    """The weights of consecutive heads, in which every KV head serves as many query heads."""

    qkv: Weight
    head_norm: RmsNorm | None
    out: Weight


@dataclass(frozen=True)
class Attention:
    runs: Sequence[HeadRun]
    scale: float
    window: int

    def forward(self, ops: Ops, x: Tensor, layout: Layout, cos_sin: Tensor, caches: Sequence[KVCache]) -> Tensor:
        """There is a cache for each run."""
        terms = []
        for run, cache in zip(self.runs, caches, strict=True):
            qkv = ops.linear(x, run.qkv)
            if run.head_norm:
                ops.norm_heads(qkv, run.head_norm.weight, cache.head_size, run.head_norm.eps)
            ops.rope_store(qkv, cos_sin, cache, layout)
            terms.append(ops.linear(ops.attention(qkv, cache, layout, self.scale, self.window), run.out))
        for term in terms[1:]:
            ops.add(term, terms[0])
        return terms[0]


@dataclass(frozen=True)
class Mlp:
    up: Weight
    activate: Callable[[Tensor], Tensor]
    down: Weight

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(self.activate(ops.linear(x, self.up)), self.down)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
