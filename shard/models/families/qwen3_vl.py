"""The language model of Qwen3-VL: Qwen3, with RoPE on three axes, and DeepStack features after its first layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import QK_NORMS

NAMES = Names(other_bases=("model.language_model.", "language_model.model.", "language_model."))


def describe(config: Mapping[str, Any], head_size: int | None = 128) -> Architecture:
    """`head_size` is the default of head_dim."""
    model = llama.describe_shape({"head_dim": head_size, "rope_theta": 500_000, **config})
    return replace(model, names=NAMES, deepstack_layers=config["deepstack_layers"]).with_mixers(head_norms=QK_NORMS)
