"""DeepSeek-V2-Lite: V3's attention, with a softmax router. The full V2 also routes by groups, and is refused."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import deepseek_v3


def describe(config: Mapping[str, Any]) -> Architecture:
    config = {"first_k_dense_replace": 0, "n_shared_experts": 2, **config}
    # DeepSeek's code obeys norm_topk_prob and transformers' does not, so a model that sets it has no one right answer.
    deepseek_v3.require(
        config, scoring_func="softmax", topk_method="greedy", routed_scaling_factor=1, norm_topk_prob=False
    )
    return deepseek_v3.add_experts(deepseek_v3.describe_dense(config), config, "all")
