"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.rope import Rope


def describe(config: Mapping[str, Any]) -> Architecture:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ConfigError(f"The activation {activation!r} is not supported; Phalanx has silu.")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        query_heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        embedding_rows=config["vocab_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=Rope.from_config(config, head_size),
        tied_embeddings=config.get("tie_word_embeddings", False),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )
