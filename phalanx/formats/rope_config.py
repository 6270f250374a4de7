"""How far a model's positions reach, from its config.json. The scheduler and the shards must read it alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phalanx.errors import ConfigError

_ORIGINAL = "original_max_position_embeddings"
_INTERLEAVED_SECTIONS = {"qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10)}
"""The families whose RoPE interleaves three axes, by how their model_type begins, and transformers' default counts."""


@dataclass(frozen=True)
class RopeSwitch:
    """RoPE whose frequencies depend on a sequence's length, once that is over `length`."""

    length: int
    recomputes: bool
    """Whether the tokens up to there are then computed again (LongRoPE), or stay as they are (dynamic)."""


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of transformers 4 (rope_theta, rope_scaling) or 5, as the latter's rope_parameters with no gaps."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"The model's config.json has {given!r} for its RoPE scaling, which must be an object.")
    defaults = {"rope_theta": 10_000, "partial_rotary_factor": 1}
    settings: dict[str, Any] = {name: config.get(name) or default for name, default in defaults.items()}
    settings |= {name: value for name, value in given.items() if value is not None}
    older = settings.pop("type", "default")
    kind = settings.get("rope_type", older)
    # Phi-3's first configs had other names for it.
    if kind in ("su", "yarn") and config.get("model_type") == "phi3":
        kind = "longrope"
    declared = _declared_positions(config)
    original = declared if kind == "dynamic" else config.get(_ORIGINAL) or settings.get(_ORIGINAL, declared)
    if kind in ("yarn", "longrope"):
        settings.setdefault("factor", declared / _positive(_ORIGINAL, original))
    if kind in ("linear", "dynamic", "llama3", "yarn", "longrope"):
        _positive("the factor of its RoPE scaling", settings.get("factor"))
    for name in ("rope_theta", "attn_factor"):
        _positive(name, settings.get(name, 1))
    return {**settings, "rope_type": kind, _ORIGINAL: int(_positive(_ORIGINAL, original))}


def max_positions(config: Mapping[str, Any]) -> int:
    """The longest sequence. Some kinds of RoPE scaling reach past what the config declares."""
    settings, declared = rope_settings(config), _declared_positions(config)
    match settings["rope_type"]:
        # Gemma 3 declares the length that its scaling reaches.
        case "linear" | "dynamic" if not str(config.get("model_type")).startswith("gemma3"):
            return max(declared, int(declared * settings["factor"]))
        case "yarn":
            return max(declared, int(settings[_ORIGINAL] * settings["factor"]))
    return declared


def rope_switch(config: Mapping[str, Any]) -> RopeSwitch | None:
    settings = rope_settings(config)
    if settings["rope_type"] not in ("dynamic", "longrope"):
        return None
    return RopeSwitch(settings[_ORIGINAL], recomputes=settings["rope_type"] == "longrope")


def interleaved_sections(config: Mapping[str, Any]) -> tuple[int, ...]:
    """The mrope_section of a family whose RoPE interleaves time, an image's rows and its columns. Empty for others."""
    model_type = str(config.get("model_type"))
    if not (default := next((v for k, v in _INTERLEAVED_SECTIONS.items() if model_type.startswith(k)), None)):
        return ()
    settings = rope_settings(config)
    # transformers ignores this key and vLLM obeys it, so a model that turns it off has no one right answer.
    if not settings.get("mrope_interleaved", True):
        raise ConfigError(f"The model's config.json turns mrope_interleaved off, which {model_type} does not support.")
    if rope_switch(config):
        raise ConfigError(f"RoPE scaling that depends on a sequence's length is not supported for {model_type}.")
    match settings.get("mrope_section", default):
        case [int(time), int(rows), int(columns)] if min(time, rows, columns) >= 0:
            return time, rows, columns
        case wrong:
            raise ConfigError(f"The model's config.json has {wrong!r} for mrope_section, which must be three counts.")


def _declared_positions(config: Mapping[str, Any]) -> int:
    name, default = ("n_positions", 1024) if config.get("model_type") == "gpt2" else ("max_position_embeddings", 2048)
    return int(_positive(name, config.get(name, default)))


def _positive(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"The model's config.json has {value!r} for {name}, which must be a positive number.")
    return value
