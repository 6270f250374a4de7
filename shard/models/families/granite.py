"""Granite 3: a Llama with four multipliers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import llama


def describe(config: Mapping[str, Any]) -> Architecture:
    return replace(
        llama.describe_shape(config).with_mixers(scale=float(config.get("attention_multiplier", 1))),
        embedding_scale=float(config.get("embedding_multiplier", 1)),
        residual_scale=float(config.get("residual_multiplier", 1)),
        logit_scale=1 / config.get("logits_scaling", 1),
    )
