"""Qwen3: a norm on each query head and key head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama, qwen2

NAMES = Names(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


def describe(config: Mapping[str, Any]) -> Architecture:
    return replace(llama.describe_shape({"head_dim": 128, **config}), names=NAMES, windows=qwen2.windows(config))
