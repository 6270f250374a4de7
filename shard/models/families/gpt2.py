"""GPT-2: learned positions, layer norms, a GELU, and biases everywhere."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats.rope_config import max_positions
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.rope import Rope

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_NAMES = Names(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)


def describe(config: Mapping[str, Any]) -> Architecture:
    if (activation := config.get("activation_function", "gelu_new")) not in _TANH_GELUS:
        raise ConfigError(f"The activation {activation!r} is not supported; Phalanx has gelu_new for this family.")
    layers, width, heads = config["n_layer"], config["n_embd"], config["n_head"]
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx")
    return Architecture(
        layers=layers,
        hidden_size=width,
        mlp_size=config.get("n_inner") or 4 * width,
        query_heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("layer_norm_epsilon", 1e-5)),
        rope=Rope.none(width // heads),
        tied_embeddings=config.get("tie_word_embeddings", True),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        names=_NAMES,
        scales=tuple(scale / (index + 1) if by_depth else scale for index in range(layers)),
        learned_positions=max_positions(config),
        layer_norm=True,
        activation=("gelu", ()),
        transposed=True,
    )
