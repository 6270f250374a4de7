"""Qwen3 with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama, qwen2_moe, qwen3
from phalanx.shard.models.windows import read_windows


def describe(config: Mapping[str, Any]) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    model = llama.describe_shape(config)
    return replace(model, names=qwen3.NAMES, windows=read_windows(config, window), experts=qwen2_moe.shape(config))
