"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # float32 [head_size / 2]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_size: int) -> "Rope":
        """Takes the keys of transformers 4 (rope_theta, rope_scaling) and 5 (rope_parameters)."""
        settings = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
        if settings.get("partial_rotary_factor", 1) != 1:
            raise ConfigError("The model rotates only part of each head, which is not supported.")
        frequencies = 1 / settings.get("rope_theta", 10_000) ** (torch.arange(0, head_size, 2).float() / head_size)
        match settings.get("rope_type") or settings.get("type") or "default":
            case "default":
                return cls(frequencies)
            case "linear":
                return cls(frequencies / settings["factor"])
            case "llama3":
                # Waves that turn often within the original context stay as they are, and slow ones are stretched.
                turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
                low, high = settings["low_freq_factor"], settings["high_freq_factor"]
                kept = ((turns - low) / (high - low)).clamp(0, 1)
                return cls(torch.lerp(frequencies / settings["factor"], frequencies, kept))
            case other:
                raise ConfigError(f"The RoPE scaling {other!r} is not supported; Phalanx has linear and llama3.")

    def table(self, positions: int) -> Tensor:
        """float32 [positions, head_size]: cosines, then sines."""
        angles = torch.outer(torch.arange(positions).float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], -1)
