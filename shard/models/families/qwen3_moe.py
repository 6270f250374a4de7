"""Qwen3 with experts."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama, qwen2_moe
from phalanx.shard.models.mixers.attention import QK_NORMS, read_windows


def describe(config: Mapping[str, Any]) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    model = llama.describe_shape(config).with_mixers(head_norms=QK_NORMS, window=read_windows(config, window))
    return qwen2_moe.add_experts(model, config)
