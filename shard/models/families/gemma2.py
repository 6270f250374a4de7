"""Gemma 2: norms before and after each sublayer, a GELU gate, capped scores, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import every_nth_full, read_windows

NAMES = Names(
    mlp_norm="pre_feedforward_layernorm", after_norms=("post_attention_layernorm", "post_feedforward_layernorm")
)


def describe(config: Mapping[str, Any], full_every: int = 2) -> Architecture:
    check_activation(config)
    model = replace(
        llama.describe_shape({"head_dim": 256, "tie_word_embeddings": True, **config, "hidden_act": "silu"}),
        names=NAMES,
        activation=("gelu_gate", ()),
        norm_offset=1,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=float(config.get("final_logit_softcapping", 30) or 0),
    )
    return model.with_mixers(
        window=windows(config, full_every),
        scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=float(config.get("attn_logit_softcapping", 50) or 0),
    )


def check_activation(config: Mapping[str, Any]) -> None:
    if (activation := config.get("hidden_activation") or "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise ConfigError(f"The activation {activation!r} is not supported; Phalanx has gelu_pytorch_tanh for Gemma.")


def windows(config: Mapping[str, Any], full_every: int) -> list[int]:
    return read_windows(config, config.get("sliding_window", 4096), every_nth_full(config, full_every))
