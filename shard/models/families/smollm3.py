"""SmolLM3: a Llama in which some layers have no RoPE."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import every_nth_full, read_windows
from phalanx.shard.models.rope import Rope

_DEFAULTS = {"rope_theta": 2_000_000, "tie_word_embeddings": True, "num_key_value_heads": 4}


def describe(config: Mapping[str, Any]) -> Architecture:
    model = llama.describe_shape({**_DEFAULTS, **config})
    if model.rope.switch:
        raise ConfigError("RoPE scaling that depends on a sequence's length is not supported for SmolLM3.")
    layers, listed = range(len(model.layers)), config.get("no_rope_layers")
    if listed is not None and len(listed) < len(layers):
        raise ConfigError(f"The model's config.json has {len(listed)} no_rope_layers for {len(layers)} layers.")
    # In spite of the list's name, a 1 marks a layer that has RoPE.
    usual = every_nth_full(config, config.get("no_rope_layer_interval", 4))
    unrotated = {layer for layer in layers if not (listed[layer] if listed else layer in usual)}
    window, none = (
        config.get("sliding_window") if config.get("use_sliding_window") else None,
        Rope.none(model.rope.head_size),
    )
    ropes = [none if layer in unrotated else None for layer in layers]
    return model.with_mixers(rope=ropes, window=read_windows(config, window, unrotated))
