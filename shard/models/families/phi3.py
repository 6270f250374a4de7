"""Phi-3 and the later models of its type: fused projections, a window, and RoPE on all or part of each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import read_windows


def describe(config: Mapping[str, Any]) -> Architecture:
    model = llama.describe_shape({"rms_norm_eps": 1e-5, **config}, partial_rope=True)
    model = model.with_mixers(qkv=("self_attn.qkv_proj",), window=read_windows(config, config.get("sliding_window")))
    return replace(model, names=Names(up=("mlp.gate_up_proj",)))
