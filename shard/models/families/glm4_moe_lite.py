"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import deepseek_v3

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def describe(config: Mapping[str, Any]) -> Architecture:
    return deepseek_v3.describe({**_DEFAULTS, **config})
