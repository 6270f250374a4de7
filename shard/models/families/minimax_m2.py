"""MiniMax-M2: Mixtral's experts under a biased router, norms of all the queries and all the keys, and partial RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture, BiasedChoice, MixtureShape
from phalanx.shard.models.families import deepseek_v3, llama, mixtral
from phalanx.shard.models.mixers.attention import QK_NORMS

_LAYOUTS = (
    replace(mixtral.PUBLISHED, choice_bias="block_sparse_moe.e_score_correction_bias"),
    replace(STACKED_EXPERTS, choice_bias="mlp.e_score_correction_bias"),
)
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "qk_norm_type": "per_layer",
    "attention_bias": False,
    "mlp_bias": False,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
}
_FULL_ATTENTION = 1


def describe(config: Mapping[str, Any]) -> Architecture:
    config = {"head_dim": 128, "rope_theta": 5e6, **config}
    deepseek_v3.require(config, **_FIXED)
    rotated = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} if config.get("rotary_dim") else {}
    model = llama.describe({**rotated, **config}, partial_rope=True)
    deepseek_v3.per_layer(config, "attn_type_list", [_FULL_ATTENTION] * len(model.layers), (_FULL_ATTENTION,))
    counts = config.get("num_experts") or config["num_local_experts"], config["num_experts_per_tok"]
    choice = BiasedChoice(groups=1, kept_groups=1, renormalises=True, factor=1)
    model = model.with_experts(MixtureShape(*counts, config["intermediate_size"], _LAYOUTS, choice))
    return model.with_mixers(wide_norms=QK_NORMS if config.get("use_qk_norm", True) else ())
