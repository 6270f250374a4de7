"""The one argument that a step passes down through a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.low_rank import LowRankBank, LowRankTerm
from phalanx.kernels.ops import Fusion, KVCache, Layout, Ops, Weight
from phalanx.kernels.recurrent import StateLayout
from phalanx.shard.cache.state_store import LayerStates, StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group

_KEPT_SLOTS = "adapter slots of the kept rows"


@dataclass(frozen=True)
class StepAdapters:
    banks: Sequence[LowRankBank]
    """By `Weight.target`. A weight past the end has no adapter."""
    rows: Tensor
    """int32 [T]: each token's slot, or -1."""


@dataclass(frozen=True)
class StepContext:
    """Steps of one shape have their tensors at the same addresses, so that CUDA graphs and CPU recordings replay."""

    ops: Ops
    group: Group
    """The ranks, for collectives."""
    cache: CacheStore
    layouts: Sequence[Layout]
    """One for each cache group. They differ only in their slots and block tables."""
    states: StateStore | None = None
    state_layout: StateLayout | None = None
    """Both are set only for a model with recurrent layers."""
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What a layer hands to later layers in this step, such as an indexer's selection. Each step starts with none."""
    adapters: StepAdapters | None = None
    """None if no token of the step has an adapter."""

    @property
    def positions(self) -> Tensor:
        return self.layouts[0].positions

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """`Ops.linear`, with each token's adapter."""
        out = self.ops.linear(x, weight)
        if term := self.term_for(weight):
            self.ops.add_low_rank(x, term, out)
        return out

    def fused_linear(self, fusion: Fusion, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        """`Fusion.linear`, with each token's adapter."""
        return fusion.linear(x, weight, out, self.term_for(weight))

    def term_for(self, weight: Weight) -> LowRankTerm | None:
        if not (adapters := self.adapters) or weight.target is None or weight.target >= len(adapters.banks):
            return None
        return LowRankTerm(adapters.banks[weight.target], self.carried.get(_KEPT_SLOTS, adapters.rows))

    def keep_adapters_of(self, rows: Tensor) -> None:
        """Says that later products get only these rows."""
        if self.adapters:
            # The op takes floats, and only copies their bits.
            taken = self.ops.take_rows(self.adapters.rows.view(torch.float32)[:, None], rows)
            self.carried[_KEPT_SLOTS] = taken.view(torch.int32)[:, 0]

    def cache_of(self, layer: int) -> tuple[Layout, Sequence[KVCache]]:
        """Where the step's tokens are in this layer's cache, and that cache for each run of heads."""
        group, caches = self.cache.for_layer(layer)
        return self.layouts[group], caches

    def vectors_of(self, layer: int) -> tuple[Layout, Sequence[VectorCache]]:
        """The same for a layer with a `VectorSpec`, which has a cache for each of its widths."""
        return self.layouts[0], self.cache.vectors_for(layer)

    def states_of(self, layer: int) -> tuple[StateLayout, LayerStates]:
        """The states that the step reads and writes, and this layer's tensors of states."""
        assert self.states and self.state_layout
        return self.state_layout, self.states.by_layer[layer]
