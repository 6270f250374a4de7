"""The one argument that a step passes down through a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from phalanx.kernels.latent import VectorCache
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
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What a layer hands to later layers in this step, such as an indexer's selection. Each step starts with none."""

    @property
    def positions(self) -> Tensor:
        return self.layouts[0].positions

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
