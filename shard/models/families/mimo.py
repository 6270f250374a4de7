"""MiMo-7B: a Qwen2, with a head for multi-token prediction that is not loaded."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import deepseek_v3, qwen2


def describe(config: Mapping[str, Any]) -> Architecture:
    deepseek_v3.require(config, use_mrope=False)
    return qwen2.describe(config)
