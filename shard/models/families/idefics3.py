"""The language model of Idefics3 and SmolVLM, which is a Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama


def describe(config: Mapping[str, Any]) -> Architecture:
    if (kind := config["text_model_type"]) != "llama":
        raise ConfigError(f"The model's text_config is of type {kind!r}, and Phalanx has only llama for this family.")
    return replace(llama.describe(config), names=Names(base="model.text_model."))
