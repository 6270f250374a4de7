"""The tensors of a rank's recurrent states."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.kernels.cpu.memory import reserve
from phalanx.shard.cache.state_spec import StateSpec


class LayerStates(NamedTuple):
    inputs: Tensor  # float32 [states, taps, held channels]
    heads: Tensor  # float32 [states, held heads, key size, value size]


class StateStore:
    """A state holds garbage until a step stores it. On a CPU it takes no memory until then."""

    def __init__(self, specs: Mapping[int, StateSpec], device: torch.device, num_states: int) -> None:
        """`specs` has the recurrent layers, by index."""

        def empty(*shape: int) -> Tensor:
            # Kernels need an address even in trial steps, which may run with no states.
            shape = max(num_states, 1), *shape
            if device.type == "cpu":
                return reserve(shape, torch.float32)
            return torch.empty(shape, dtype=torch.float32, device=device)

        self.specs, self.num_states = specs, num_states
        self.by_layer = {
            layer: LayerStates(
                empty(spec.taps, sum(map(len, spec.held_channels))), empty(len(spec.held_heads), *spec.head_shape)
            )
            for layer, spec in specs.items()
        }
        self.tensors = [tensor.flatten(1) for layer in self.by_layer.values() for tensor in layer]
        """Each layer's inputs and then its heads, as float32 [states, values]."""
