"""Qwen1.5-MoE and Qwen2 with experts, beside one that every token shares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture, ExpertNames, MixtureShape
from phalanx.shard.models.families import llama
from phalanx.shard.models.windows import read_windows

_EACH, _SHARED = "mlp.experts.{}.", "mlp.shared_expert."
PUBLISHED = ExpertNames("mlp.gate", (f"{_EACH}gate_proj", f"{_EACH}up_proj"), f"{_EACH}down_proj")
_SHARED_NAMES = ExpertNames(
    "mlp.shared_expert_gate", (f"{_SHARED}gate_proj", f"{_SHARED}up_proj"), f"{_SHARED}down_proj"
)


def describe(config: Mapping[str, Any]) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    # Its window is in every other one of the first layers, unlike that of the dense Qwen2.
    sliding = range(0, config.get("max_window_layers", 28), 2) if window else ()
    return replace(
        llama.describe_shape(config),
        qkv_bias=config.get("qkv_bias", True),
        attention_out_bias=False,
        windows=read_windows(config, window, sliding),
        experts=replace(shape(config), shared=_SHARED_NAMES, shared_width=config["shared_expert_intermediate_size"]),
    )


def shape(config: Mapping[str, Any]) -> MixtureShape:
    layers, step = range(config["num_hidden_layers"]), config.get("decoder_sparse_step", 1)
    return MixtureShape(
        count=config.get("num_local_experts") or config["num_experts"],
        choices=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layouts=(PUBLISHED, STACKED_EXPERTS),
        scoring="chosen" if config.get("norm_topk_prob") else "all",
        dense_layers=frozenset(i for i in layers if (i + 1) % step or i in (config.get("mlp_only_layers") or ())),
    )
