"""Rotary position embeddings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from phalanx.errors import ConfigError
from phalanx.formats.rope_config import RopeSwitch, interleaved_sections, rope_settings, rope_switch

Floats = npt.NDArray[np.floating[Any]]
Ints = npt.NDArray[np.integer[Any]]

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_SETTINGS = {
    *("rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


@dataclass(frozen=True, eq=False)
class Rope:
    head_size: int
    frequencies: Floats
    """One for each pair that turns, which need not be all of a head."""
    magnitude: float = 1.0
    switch: RopeSwitch | None = None
    long_frequencies: Callable[[Ints], Floats] | None = None
    """Lengths [T, 1] past the switch -> [T, pairs] or [pairs]."""
    sections: tuple[int, ...] = ()
    """If a position has several axes, how many pairs each one turns."""
    interleaves: bool = False
    """Whether the axes take turns from pair to pair. Otherwise each axis has one run of pairs."""

    @classmethod
    def none(cls, head_size: int) -> "Rope":
        return cls(head_size, np.zeros(0))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_size: int, may_be_partial: bool = False) -> "Rope":
        if not (sections := interleaved_sections(config)):
            return cls._on_one_axis(config, rope_settings(config), head_size, may_be_partial)
        settings = {k: v for k, v in rope_settings(config).items() if k not in ("mrope_section", "mrope_interleaved")}
        return replace(
            cls._on_one_axis(config, settings, head_size, may_be_partial), sections=sections, interleaves=True
        )

    @classmethod
    def _on_one_axis(
        cls, config: Mapping[str, Any], settings: Mapping[str, Any], head_size: int, may_be_partial: bool
    ) -> "Rope":
        if (kind := settings["rope_type"]) not in _KINDS:
            raise ConfigError(f"The RoPE scaling {kind!r} is not supported; Phalanx has {', '.join(_KINDS[1:])}.")
        if unknown := sorted(settings.keys() - _SETTINGS - ({"attn_factor"} if kind == "yarn" else set())):
            raise ConfigError(f"The model's RoPE settings have {', '.join(unknown)}, which is not supported.")
        if kind == "proportional":
            return cls(head_size, _proportional(settings, head_size))
        width = int(head_size * (part := settings["partial_rotary_factor"]))
        if part != 1 and not (may_be_partial and 0 < width <= head_size and width % 2 == 0):
            raise ConfigError(
                f"The model rotates part of each head (partial_rotary_factor {part}), which is not supported."
            )

        theta, factor, original = settings["rope_theta"], settings.get("factor", 1), settings[_ORIGINAL]
        exponents = -np.arange(0, width, 2) / width
        plain = theta**exponents
        match kind:
            case "linear":
                return cls(head_size, plain / factor)
            case "llama3":
                # Waves that turn often within the original context stay as they are, and slow ones are stretched.
                low, high = settings["low_freq_factor"], settings["high_freq_factor"]
                kept = (original * plain / (2 * math.pi) - low) / ((high - low) or 1e-9)
                return cls(head_size, _stretch(plain, factor, 1 - kept))
            case "yarn":
                return cls(head_size, _stretch(plain, factor, _yarn_ramp(settings, width)), _yarn_magnitude(settings))
            case "dynamic":
                power = width / (width - 2)

                def grown(lengths: Ints) -> Floats:
                    return np.asarray((theta * (1 + factor * (lengths / original - 1)) ** power) ** exponents)

                return cls(head_size, plain, 1.0, rope_switch(config), grown)
            case "longrope":
                short, long = (plain / _divisors(settings, key, len(plain)) for key in ("short_factor", "long_factor"))
                magnitude = settings.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
                return cls(head_size, short, float(magnitude), rope_switch(config), lambda lengths: long)
        return cls(head_size, plain)

    def cos_sin(self, positions: Ints, lengths: Ints | None = None) -> Floats:
        """float32 [T, head_size]: cosines, then sines. With lengths, for sequences that are past the switch."""
        # Most of proportional RoPE's pairs stand still.
        frequencies = np.trim_zeros(self.frequencies, "b") if self.magnitude == 1 else self.frequencies
        if self.long_frequencies and lengths is not None:
            frequencies = self.long_frequencies(lengths[:, None])
        pairs = frequencies.shape[-1]
        # Angles are rounded to float32, as they were in training.
        angles = positions[:, None].astype(np.float32) * frequencies.astype(np.float32)
        table = np.zeros((len(positions), 2, self.head_size // 2), np.float32)
        table[:, 0] = 1
        table[:, 0, :pairs], table[:, 1, :pairs] = np.cos(angles) * self.magnitude, np.sin(angles) * self.magnitude
        return table.reshape(len(positions), self.head_size)

    @property
    def column_axes(self) -> Ints:
        """For each column of `cos_sin`, the axis whose position it takes."""
        if not self.interleaves:
            return np.tile(np.repeat(np.arange(len(self.sections)), self.sections), 2)
        turns, axes = np.divmod(np.arange(self.head_size // 2), len(self.sections))
        # Time, the first axis, takes the turns of any axis that has had its count.
        return np.tile(np.where(turns < np.array(self.sections)[axes], axes, 0), 2)

    @property
    def head_order(self) -> list[int]:
        """Kernels pair element i with i + head_size / 2. This order of a query or key puts the model's pairs there."""
        pairs, half = len(self.frequencies), self.head_size // 2
        return [
            *range(pairs),
            *range(2 * pairs, half + pairs),
            *range(pairs, 2 * pairs),
            *range(half + pairs, 2 * half),
        ]


def rotated_order(size: int, pairs_neighbours: bool) -> list[int]:
    """Like `Rope.head_order`, for a part of a head that turns whole."""
    return [*range(0, size, 2), *range(1, size, 2)] if pairs_neighbours else list(range(size))


def yarn_score_factor(config: Mapping[str, Any]) -> float:
    """What DeepSeek's attention multiplies a whole score by, the part that RoPE does not turn included."""
    settings = rope_settings(config)
    if settings["rope_type"] == "default":
        return 1
    return float(1 + 0.1 * settings.get("mscale_all_dim", 0) * math.log(max(settings.get("factor", 1), 1))) ** 2


def _proportional(settings: Mapping[str, Any], head_size: int) -> Floats:
    """The exponents and the pairs are those of the whole head, and the slowest pairs stand still."""
    part, factor = settings["partial_rotary_factor"], settings.get("factor", 1)
    if not (0 <= part <= 1 and factor > 0):
        raise ConfigError(
            "Proportional RoPE needs a partial_rotary_factor from 0 to 1 and a positive factor, "
            f"not {part} and {factor}."
        )
    pairs = np.arange(head_size // 2)
    return np.where(pairs < part * head_size // 2, settings["rope_theta"] ** (-2 * pairs / head_size) / factor, 0)


def _stretch(frequencies: Floats, factor: float, share: Floats) -> Floats:
    return np.asarray(frequencies * (1 + share.clip(0, 1) * (1 / factor - 1)))


def _yarn_ramp(settings: Mapping[str, Any], width: int) -> Floats:
    """Rises from 0 to 1 between the pairs that turn beta_fast and beta_slow times in the original context."""
    first, last = (
        width / 2 * math.log(settings[_ORIGINAL] / (2 * math.pi * turns), settings["rope_theta"])
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return np.asarray((np.arange(width // 2) - first) / ((last - first) or 0.001))


def _yarn_magnitude(settings: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(settings["factor"], 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    derived = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    # Near namesakes: transformers' attention_factor replaces the magnitude, and vLLM's attn_factor multiplies it.
    return float(settings.get("attention_factor", derived * settings.get("attn_factor", 1)))


def _divisors(settings: Mapping[str, Any], name: str, pairs: int) -> Floats:
    divisors = np.array(settings[name], float)
    if divisors.shape != (pairs,) or not (divisors > 0).all():
        raise ConfigError(f"The model's {name} must be {pairs} positive numbers, one for each pair that RoPE turns.")
    return divisors
