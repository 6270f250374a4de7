"""Kimi K2.5 and later, without the image side: a DeepSeek-V3 under another prefix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import deepseek_v3

_NAMES = Names(
    other_bases=("language_model.model.", "model.language_model."),
    # When transformers saves this model, its renaming of the tower's layers also reaches the text's.
    other_layers=("blocks",),
    unused=r"(^|\.)(vision_tower|mm_projector)\.",
)


def describe(config: Mapping[str, Any]) -> Architecture:
    if (kind := config["text_model_type"]) not in ("kimi_k2", "deepseek_v3"):
        raise ConfigError(f"The model's text_config is of type {kind!r}, and Phalanx has only kimi_k2 for this family.")
    return replace(deepseek_v3.describe(config), names=_NAMES)
