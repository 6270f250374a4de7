"""Qwen2 and 2.5: biases on queries, keys and values, and perhaps a window in the later layers."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import read_windows


def describe(config: Mapping[str, Any]) -> Architecture:
    return llama.describe_shape(config).with_mixers(qkv_bias=True, out_bias=False, window=windows(config))


def windows(config: Mapping[str, Any]) -> list[int]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return read_windows(config, window, range(config.get("max_window_layers", 28), config["num_hidden_layers"]))
