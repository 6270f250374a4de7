"""Llama 2 and 3, and models of their shape such as SmolLM2. Most other families are described by how they differ."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats.rope_config import max_positions
from phalanx.shard.models.architecture import Architecture, LayerSpec, MlpShape
from phalanx.shard.models.mixers.attention import AttentionSpec, read_windows
from phalanx.shard.models.rope import Rope


def describe(config: Mapping[str, Any], partial_rope: bool = False) -> Architecture:
    model = describe_shape(config, partial_rope)
    # For a Llama, transformers neither applies sliding_window nor ignores it: only its cache slides.
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if any(0 < size < max_positions(config) for size in read_windows(config, window)):
        raise ConfigError(f"The model's config.json sets sliding_window, which a {config['model_type']} does not have.")
    return model


def describe_shape(config: Mapping[str, Any], partial_rope: bool = False) -> Architecture:
    """A Llama with no check of sliding_window, for families that read their own windows."""
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ConfigError(f"The activation {activation!r} is not supported; Phalanx has silu for this family.")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    kv_heads, has_bias = config.get("num_key_value_heads") or heads, config.get("attention_bias", False)
    attention = AttentionSpec(heads, kv_heads, head_size, qkv_bias=has_bias, out_bias=has_bias)
    return Architecture(
        layers=LayerSpec(attention, MlpShape(config["intermediate_size"])).times(config["num_hidden_layers"]),
        hidden_size=config["hidden_size"],
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=Rope.from_config(config, head_size, partial_rope),
        tied_embeddings=config.get("tie_word_embeddings", False),
        mlp_bias=config.get("mlp_bias", False),
    )
