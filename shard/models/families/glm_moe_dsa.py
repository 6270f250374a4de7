"""GLM-5: DeepSeek-V3.2, but its indexer's RoPE pairs neighbours, and a layer may reuse an earlier layer's selection."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import deepseek_v32

_DEFAULTS = {"indexer_rope_interleave": True, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}


def describe(config: Mapping[str, Any]) -> Architecture:
    return deepseek_v32.describe({**_DEFAULTS, **config})
