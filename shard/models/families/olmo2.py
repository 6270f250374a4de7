"""OLMo 2: norms after each sublayer and none before, and norms of all the queries and of all the keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import QK_NORMS

_NAMES = Names(mixer_norm="", mlp_norm="", after_norms=("post_attention_layernorm", "post_feedforward_layernorm"))


def describe(config: Mapping[str, Any]) -> Architecture:
    return replace(llama.describe({"rms_norm_eps": 1e-5, **config}), names=_NAMES).with_mixers(wide_norms=QK_NORMS)
