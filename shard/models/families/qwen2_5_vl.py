"""The language model of Qwen2.5-VL: Qwen2, with RoPE's pairs shared among time, an image's rows and its columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import qwen2


def describe(config: Mapping[str, Any]) -> Architecture:
    model, sections = qwen2.describe(config), tuple(config["mrope_section"])
    head_size = model.rope.head_size
    if len(sections) != 3 or min(sections) < 0 or 2 * sum(sections) != head_size:
        raise ConfigError(f"The model's mrope_section must be three counts that add up to {head_size // 2}.")
    if model.rope.switch:
        raise ConfigError("RoPE scaling that depends on a sequence's length is not supported for Qwen2.5-VL.")
    names = Names(other_bases=("model.language_model.",))
    return replace(model, names=names, rope=replace(model.rope, sections=sections))
