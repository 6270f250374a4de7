"""The model families, by the model_type of their config.json."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models import llama
from phalanx.shard.models.architecture import Architecture

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {"llama": llama.describe}


def describe(config_json: str) -> Architecture:
    """Reads a config.json, and refuses anything in it that would change the maths and is not implemented."""
    config = json.loads(config_json)
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise ConfigError(f"The model type {model_type!r} is not supported; Phalanx runs: {', '.join(FAMILIES)}.")
    try:
        return FAMILIES[model_type](config)
    except KeyError as error:
        raise ConfigError(f"The model's config.json lacks {error}.") from None
