"""Granite 3 with experts."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture, ExpertNames, MixtureShape
from phalanx.shard.models.families import granite

_MOE = "block_sparse_moe."
LAYOUTS = (
    ExpertNames(f"{_MOE}router.layer", (f"{_MOE}input_linear",), f"{_MOE}output_linear", stacked=True),
    ExpertNames(f"{_MOE}router", (f"{_MOE}experts.gate_up_proj",), f"{_MOE}experts.down_proj", stacked=True),
)


def describe(config: Mapping[str, Any]) -> Architecture:
    counts = config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2)
    return granite.describe(config).with_experts(MixtureShape(*counts, config["intermediate_size"], LAYOUTS))
