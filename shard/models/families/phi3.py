"""Phi-3 and the later models of its type: fused projections, a window, and RoPE on all or part of each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.windows import read_windows

_NAMES = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))


def describe(config: Mapping[str, Any]) -> Architecture:
    model = llama.describe_shape({"rms_norm_eps": 1e-5, **config}, partial_rope=True)
    return replace(model, names=_NAMES, windows=read_windows(config, config.get("sliding_window")))
