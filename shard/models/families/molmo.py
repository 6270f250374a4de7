"""The language model of Molmo-7B-D and Molmo-72B: Qwen2 in OLMo's names, with more embeddings for images' tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama

_NAMES = Names(
    base="model.transformer.",
    embedding="wte",
    embedding_tensors=("embedding", "new_embedding"),
    final_norm="ln_f",
    output="model.transformer.ff_out",
    layers="blocks",
    mixer_norm="attn_norm",
    mlp_norm="ff_norm",
    up=("ff_proj",),
    down="ff_out",
)
_OF_OTHER_MOLMOS = ("attention_layer_norm", "norm_after", "clip_qkv", "moe_num_experts", "weight_tying")


def describe(config: Mapping[str, Any]) -> Architecture:
    found = [name for name in _OF_OTHER_MOLMOS if config.get(name)]
    if found := found + ["layer_norm_type"] * (config.get("layer_norm_type", "rms") != "rms"):
        raise ConfigError(f"The model's config.json sets {found[0]}; of the Molmos, Phalanx runs 7B-D and 72B.")
    ours = {
        "vocab_size": config.get("embedding_size") or config["vocab_size"],
        # Molmo's size counts the gate too.
        "intermediate_size": config["intermediate_size"] // 2,
        "rms_norm_eps": config.get("layer_norm_eps", 1e-5),
        "tie_word_embeddings": False,
    }
    model = replace(llama.describe_shape({**config, **ours}), names=_NAMES, added_rows=128, gate_is_last=True)
    return model.with_mixers(qkv=("att_proj",), qkv_bias=config.get("qkv_bias", False), out="attn_out")
