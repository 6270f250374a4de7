"""Qwen1.5-MoE and Qwen2 with experts, and one more expert that every token uses."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture, ExpertNames, MixtureShape
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import read_windows

_EACH, _SHARED = "mlp.experts.{}.", "mlp.shared_expert."
PUBLISHED = ExpertNames("mlp.gate", (f"{_EACH}gate_proj", f"{_EACH}up_proj"), f"{_EACH}down_proj")
_SHARED_NAMES = ExpertNames(
    "mlp.shared_expert_gate", (f"{_SHARED}gate_proj", f"{_SHARED}up_proj"), f"{_SHARED}down_proj"
)


def describe(config: Mapping[str, Any]) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    # Unlike the dense Qwen2, this family has its window in every other one of the first layers.
    sliding = range(0, config.get("max_window_layers", 28), 2) if window else ()
    model = llama.describe_shape(config).with_mixers(
        qkv_bias=config.get("qkv_bias", True), out_bias=False, window=read_windows(config, window, sliding)
    )
    return add_experts(model, config, config["shared_expert_intermediate_size"])


def add_experts(
    model: Architecture,
    config: Mapping[str, Any],
    shared_width: int = 0,
    layouts: tuple[ExpertNames, ...] = (PUBLISHED, STACKED_EXPERTS),
) -> Architecture:
    layers, step = range(config["num_hidden_layers"]), config.get("decoder_sparse_step", 1)
    experts = MixtureShape(
        count=config.get("num_local_experts") or config["num_experts"],
        choices=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layouts=layouts,
        scoring="chosen" if config.get("norm_topk_prob") else "all",
        shared=_SHARED_NAMES,
        shared_width=shared_width,
    )
    dense = {i for i in layers if (i + 1) % step or i in (config.get("mlp_only_layers") or ())}
    return model.with_experts(experts, dense)
