"""Qwen3-VL with experts. The weights of a token's experts always add up to one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture
from phalanx.shard.models.families import qwen2_moe, qwen3_vl

# Qwen published each expert as [inputs, outputs], under the names that transformers 5 uses for [outputs, inputs].
_LAYOUTS = (qwen2_moe.PUBLISHED, STACKED_EXPERTS, replace(STACKED_EXPERTS, transposed=True))


def describe(config: Mapping[str, Any]) -> Architecture:
    model = qwen3_vl.describe(config, head_size=None)
    return qwen2_moe.add_experts(model, {**config, "norm_topk_prob": True}, layouts=_LAYOUTS)
