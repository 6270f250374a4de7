"""The one argument that a step passes down through a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.ops import KVCache, Layout, Ops
from phalanx.kernels.recurrent import StateLayout
from phalanx.shard.cache.state_store import LayerStates, StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group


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

    @property
    def positions(self) -> Tensor:
        return self.layouts[0].positions

    def cache_of(self, layer: int) -> tuple[Layout, Sequence[KVCache]]:
        """Where the step's tokens are in this layer's cache, and that cache for each run of heads."""
        group, caches = self.cache.for_layer(layer)
        return self.layouts[group], caches

    def states_of(self, layer: int) -> tuple[StateLayout, LayerStates]:
        """The states that the step reads and writes, and this layer's tensors of states."""
        assert self.states and self.state_layout
        return self.state_layout, self.states.by_layer[layer]
