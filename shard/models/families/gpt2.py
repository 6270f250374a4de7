"""GPT-2: learned positions, layer norms, a GELU, and biases everywhere."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats.rope_config import max_positions
from phalanx.shard.models.architecture import Architecture, LayerSpec, MlpShape, Names
from phalanx.shard.models.mixers.attention import AttentionSpec
from phalanx.shard.models.rope import Rope

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_NAMES = Names(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    mixer_norm="ln_1",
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
    attention = AttentionSpec(
        heads, heads, width // heads, qkv=("attn.c_attn",), qkv_bias=True, out="attn.c_proj", out_bias=True
    )
    return Architecture(
        layers=LayerSpec(attention, MlpShape(config.get("n_inner") or 4 * width)).times(layers),
        hidden_size=width,
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("layer_norm_epsilon", 1e-5)),
        rope=Rope.none(width // heads),
        tied_embeddings=config.get("tie_word_embeddings", True),
        mlp_bias=True,
        names=_NAMES,
        learned_positions=max_positions(config),
        layer_norm=True,
        activation=("gelu", ()),
        transposed=True,
    ).with_mixers(scale=[scale / (index + 1) for index in range(layers)] if by_depth else scale)
