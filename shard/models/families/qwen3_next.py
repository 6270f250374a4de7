"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest, and experts with a shared one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, LayerSpec, PredictionHeadSpec
from phalanx.shard.models.families import deepseek_v3, llama, qwen2_moe
from phalanx.shard.models.mixers.attention import QK_NORMS, AttentionSpec, every_nth_full
from phalanx.shard.models.mixers.delta_net import DeltaNetSpec
from phalanx.shard.models.mixers.recurrent import FULL_ATTENTION, LINEAR_ATTENTION, RecurrentHeads, read_kinds

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}


def describe(config: Mapping[str, Any]) -> Architecture:
    model = describe_dense(config, is_grouped=True)
    if not config["num_experts"]:
        return model
    return qwen2_moe.add_experts(model, {"norm_topk_prob": True, **config}, config["shared_expert_intermediate_size"])


def describe_head(model: Architecture, config: Mapping[str, Any]) -> PredictionHeadSpec:
    """Also Qwen3.5's. Qwen3-Next's checkpoints have a head that their configs do not announce."""
    deepseek_v3.require_head(config.get("mtp_num_hidden_layers", 1), "mtp_num_hidden_layers")
    deepseek_v3.require(config, mtp_use_dedicated_embeddings=False)
    attention = next(mixer for mixer in model.mixers.values() if isinstance(mixer, AttentionSpec))
    return PredictionHeadSpec(
        layers=(LayerSpec(attention, model.head_mlp),),
        stored_layers="mtp.layers",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )


def describe_dense(config: Mapping[str, Any], is_grouped: bool) -> Architecture:
    if (gate := config.get("output_gate_type") or "silu") not in ("silu", "swish"):
        raise ConfigError(f"The output_gate_type {gate!r} is not supported; Phalanx has silu for this family.")
    model = replace(llama.describe_shape({**_DEFAULTS, **config}, partial_rope=True), norm_offset=1)
    count, linear = len(model.layers), every_nth_full(config, config.get("full_attention_interval", 4))
    listed = config.get("layer_types") or [LINEAR_ATTENTION if i in linear else FULL_ATTENTION for i in range(count)]
    heads = RecurrentHeads(
        count=config["linear_num_value_heads"],
        groups=config["linear_num_key_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        convolution_width=config["linear_conv_kernel_dim"],
    )
    model = model.with_mixers(head_norms=QK_NORMS, is_gated=config.get("attn_output_gate", True))
    kinds = read_kinds(listed, count, LINEAR_ATTENTION)
    return model.with_mixer_in([kind == LINEAR_ATTENTION for kind in kinds], DeltaNetSpec(heads, is_grouped))
