"""Qwen3: a norm on each query head and key head."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama, qwen2
from phalanx.shard.models.mixers.attention import QK_NORMS


def describe(config: Mapping[str, Any]) -> Architecture:
    model = llama.describe_shape({"head_dim": 128, **config})
    return model.with_mixers(head_norms=QK_NORMS, window=qwen2.windows(config))
