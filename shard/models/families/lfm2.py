"""LFM2 and 2.5: a gated short convolution in most layers, and attention with norms of its heads in the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.recurrent import FULL_ATTENTION, read_kinds
from phalanx.shard.models.mixers.short_conv import ShortConvSpec

_NAMES = Names(
    final_norm="embedding_norm",
    mixer_norm="operator_norm",
    mlp_norm="ffn_norm",
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
)
_HEAD_NORMS = ("self_attn.q_layernorm", "self_attn.k_layernorm")


def describe(config: Mapping[str, Any]) -> Architecture:
    ours = {
        "intermediate_size": _mlp_width(config),
        "rms_norm_eps": config.get("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    }
    model = llama.describe_shape({"rope_theta": 1_000_000, "num_key_value_heads": 8, **config, **ours})
    model = replace(model, names=_NAMES).with_mixers(head_norms=_HEAD_NORMS, out="self_attn.out_proj")
    layers, full = range(len(model.layers)), config.get("full_attn_idxs")
    listed = config.get("layer_types") or [FULL_ATTENTION if full is None or i in full else "conv" for i in layers]
    convolution = ShortConvSpec(model.hidden_size, config.get("conv_L_cache", 3), config.get("conv_bias", False))
    return model.with_mixer_in([kind == "conv" for kind in read_kinds(listed, len(layers), "conv")], convolution)


def _mlp_width(config: Mapping[str, Any]) -> int:
    width: int = config.get("block_ff_dim") or config["intermediate_size"]
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    width, factor = 2 * width // 3, config.get("block_ffn_dim_multiplier", 1)
    unit: int = config.get("block_multiple_of", 256)
    return width if factor is None else -(-int(factor * width) // unit) * unit
