"""Mistral: a Llama with a sliding window."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import read_windows


def describe(config: Mapping[str, Any]) -> Architecture:
    return llama.describe_shape(config).with_mixers(window=read_windows(config, config.get("sliding_window", 4096)))
