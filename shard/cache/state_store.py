"""The tensors of a rank's recurrent states."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.shard.cache.state_spec import StateSpec


class LayerStates(NamedTuple):
    inputs: Tensor  # float32 [states, taps, held channels]
    heads: Tensor  # float32 [states, held heads, key size, value size]


class StateStore:
    def __init__(self, specs: Mapping[int, StateSpec], device: torch.device, num_states: int) -> None:
        """`specs` has the recurrent layers, by index."""
        self.by_layer = {
            layer: LayerStates(
                torch.empty(num_states, spec.taps, sum(map(len, spec.held_channels)), device=device),
                torch.empty(num_states, len(spec.held_heads), *spec.head_shape, device=device),
            )
            for layer, spec in specs.items()
        }
