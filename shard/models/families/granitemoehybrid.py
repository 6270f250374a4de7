"""Granite 4: Mamba-2 in most layers, usually no RoPE, and an MLP that every token uses, with or without experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, ExpertNames, MixtureShape, Names
from phalanx.shard.models.families import granite, granitemoe
from phalanx.shard.models.mixers.mamba2 import Mamba2Spec, read_step_limits
from phalanx.shard.models.mixers.recurrent import LINEAR_ATTENTION, RecurrentHeads, read_kinds
from phalanx.shard.models.rope import Rope

_SHARED = ExpertNames("", ("shared_mlp.input_linear",), "shared_mlp.output_linear")


def describe(config: Mapping[str, Any]) -> Architecture:
    shared_width = config.get("shared_intermediate_size", 1024)
    model = granite.describe({**config, "intermediate_size": shared_width, "mlp_bias": False})
    rope = model.rope if config.get("position_embedding_type") == "rope" else Rope.none(model.rope.head_size)
    model = replace(model, names=Names(up=_SHARED.up, down=_SHARED.down), rope=rope)
    if count := config.get("num_local_experts", 8):
        sizes = count, config.get("num_experts_per_tok", 2), config["intermediate_size"]
        model = model.with_experts(MixtureShape(*sizes, granitemoe.LAYOUTS, shared=_SHARED, shared_width=shared_width))
    listed = config.get("layer_types") or config.get("layers_block_type") or [LINEAR_ATTENTION] * len(model.layers)
    chosen = [kind == LINEAR_ATTENTION for kind in read_kinds(listed, len(model.layers), LINEAR_ATTENTION)]
    return model.with_mixer_in(chosen, _mamba(config)) if any(chosen) else model


def _mamba(config: Mapping[str, Any]) -> Mamba2Spec:
    count, size = config.get("mamba_n_heads", 128), config.get("mamba_d_head", "auto")
    heads = RecurrentHeads(
        count=count,
        groups=config.get("mamba_n_groups", 1),
        key_size=config.get("mamba_d_state", 256),
        value_size=config.get("mamba_expand", 2) * config["hidden_size"] // count if size == "auto" else size,
        convolution_width=config.get("mamba_d_conv", 4),
    )
    biases = config.get("mamba_proj_bias", False), config.get("mamba_conv_bias", True)
    return Mamba2Spec(heads, "mamba", *biases, read_step_limits(config.get("time_step_limit")))
