"""Gemma 3, without its image side: Gemma 2 with norms of heads in place of caps, and another RoPE in sliding layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import gemma2
from phalanx.shard.models.mixers.attention import QK_NORMS
from phalanx.shard.models.rope import Rope

_NAMES = replace(
    gemma2.NAMES,
    other_bases=("language_model.model.", "model.language_model."),
    unused=r"(^|\.)(vision_tower|multi_modal_projector)\.",
)


def describe(config: Mapping[str, Any]) -> Architecture:
    uncapped = {"final_logit_softcapping": None, **config, "attn_logit_softcapping": None}
    model = gemma2.describe(uncapped, full_every := config.get("sliding_window_pattern", 6))
    local = {"rope_theta": config["rope_local_base_freq"], "rope_parameters": config.get("local_rope_parameters")}
    window_rope = Rope.from_config(local, model.rope.head_size)
    if model.rope.switch or window_rope.switch:
        raise ConfigError("RoPE scaling that depends on a sequence's length is not supported for Gemma 3.")
    ropes = [window_rope if window else None for window in gemma2.windows(config, full_every)]
    return replace(model, names=_NAMES).with_mixers(head_norms=QK_NORMS, rope=ropes)
