"""Mixtral: a Mistral with experts."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture, ExpertNames, MixtureShape
from phalanx.shard.models.families import mistral

_EACH = "block_sparse_moe.experts.{}."
PUBLISHED = ExpertNames("block_sparse_moe.gate", (f"{_EACH}w1", f"{_EACH}w3"), f"{_EACH}w2")


def describe(config: Mapping[str, Any]) -> Architecture:
    counts = config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2)
    model = mistral.describe({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None, **config})
    return model.with_experts(MixtureShape(*counts, config["intermediate_size"], (PUBLISHED, STACKED_EXPERTS)))
