"""Qwen3.5 and 3.6 with experts. Every layer has them, and the weights of a token's experts always add up to one."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import qwen2_moe, qwen3_5

_FIXED = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": ()}


def describe(config: Mapping[str, Any]) -> Architecture:
    model = qwen3_5.describe({**config, "intermediate_size": config["moe_intermediate_size"]})
    return qwen2_moe.add_experts(model, {**config, **_FIXED}, config["shared_expert_intermediate_size"])
