"""Nemotron-H and Nemotron 3. Each layer is just one of Mamba-2, attention with no RoPE, an MLP, or experts."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import (
    Architecture,
    BiasedChoice,
    ExpertNames,
    LayerSpec,
    MixtureShape,
    MlpShape,
    Names,
    PredictionHeadSpec,
)
from phalanx.shard.models.families import deepseek_v3
from phalanx.shard.models.mixers.attention import AttentionSpec
from phalanx.shard.models.mixers.mamba2 import Mamba2Spec, read_step_limits
from phalanx.shard.models.mixers.recurrent import FULL_ATTENTION, LINEAR_ATTENTION, RecurrentHeads, read_kinds
from phalanx.shard.models.rope import Rope

_NAMES = Names(
    base="backbone.",
    other_bases=("model.",),
    embedding="embeddings",
    final_norm="norm_f",
    mixer_norm="norm",
    mlp_norm="norm",
    up=("mixer.up_proj",),
    down="mixer.down_proj",
)
_LAYOUTS = (
    ExpertNames("mixer.gate", ("mixer.experts.{}.up_proj",), "mixer.experts.{}.down_proj"),
    ExpertNames("mixer.gate", ("mixer.experts.up_proj",), "mixer.experts.down_proj", stacked=True),
)
_SHARED = ExpertNames("", ("mixer.shared_experts.up_proj",), "mixer.shared_experts.down_proj")
_LETTERS = {"M": LINEAR_ATTENTION, "*": FULL_ATTENTION, "-": "mlp", "E": "moe"}


def describe(config: Mapping[str, Any]) -> Architecture:
    for name, known in (("mlp_hidden_act", ("relu2",)), ("mamba_hidden_act", ("silu", "swish"))):
        if (activation := config.get(name, known[0])) not in known:
            raise ConfigError(f"The {name} {activation!r} is not supported; Phalanx has {known[0]} for this family.")
    # transformers' attention for this family ignores these two, so a model that needs one would run wrongly.
    for name in ("sliding_window", "attention_bias"):
        if config.get(name):
            raise ConfigError(f"The model's config.json sets {name}, which is not supported for nemotron_h.")
    listed = config.get("layers_block_type") or config.get("layer_types")
    listed = listed or [_LETTERS.get(letter, letter) for letter in config["hybrid_override_pattern"]]
    kinds = read_kinds(listed, len(listed), LINEAR_ATTENTION, "mlp", "moe")
    head_size = config.get("head_dim") or config.get("attention_head_dim") or 128
    return Architecture(
        layers=tuple(_layer(config, kind, head_size) for kind in kinds),
        hidden_size=config["hidden_size"],
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("layer_norm_epsilon", 1e-5)),
        rope=Rope.none(head_size),
        tied_embeddings=config.get("tie_word_embeddings", False),
        mlp_bias=config.get("mlp_bias", False),
        names=_NAMES,
        activation=("squared_relu", ()),
    )


def describe_head(model: Architecture, config: Mapping[str, Any]) -> PredictionHeadSpec:
    deepseek_v3.require_head(model.draft_layers, "num_nextn_predict_layers")
    kinds = config.get("mtp_layers_block_type") or config.get("mtp_hybrid_override_pattern") or "*E"
    if kinds not in ("*E", ["attention", "moe"], [FULL_ATTENTION, "moe"]):
        raise ConfigError(f"The prediction head's layers are {kinds!r}; Phalanx has only attention and then experts.")
    attention = next(layer for layer in model.layers if isinstance(layer.mixer, AttentionSpec))
    if not isinstance(experts := model.head_mlp, MixtureShape):
        raise ConfigError("The prediction head has experts and the model has none, which is not supported.")
    return PredictionHeadSpec((attention, LayerSpec(None, experts)), "mtp.layers", final_norm="{last}final_layernorm")


def _layer(config: Mapping[str, Any], kind: str, head_size: int) -> LayerSpec:
    if kind == LINEAR_ATTENTION:
        return LayerSpec(_mamba(config), None)
    if kind == FULL_ATTENTION:
        heads, qkv = config["num_attention_heads"], ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj")
        kv_heads = config.get("num_key_value_heads", 8) or heads
        return LayerSpec(AttentionSpec(heads, kv_heads, head_size, qkv=qkv, out="mixer.o_proj"), None)
    return LayerSpec(None, MlpShape(config["intermediate_size"]) if kind == "mlp" else _experts(config))


def _mamba(config: Mapping[str, Any]) -> Mamba2Spec:
    """Some settings also have an older name, which wins."""
    heads = RecurrentHeads(
        count=config["mamba_num_heads"],
        groups=config.get("mamba_n_groups", config.get("n_groups", 8)),
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        convolution_width=config.get("mamba_d_conv", config.get("conv_kernel", 4)),
    )
    biases = config.get("use_bias", False), config.get("mamba_conv_bias", config.get("use_conv_bias", True))
    limits = read_step_limits(config.get("mamba_dt_limit", config.get("time_step_limit")))
    return Mamba2Spec(heads, "mixer", *biases, limits)


def _experts(config: Mapping[str, Any]) -> MixtureShape:
    if config.get("mlp_bias"):
        raise ConfigError("The model's config.json sets mlp_bias, which is not supported for nemotron_h's experts.")
    return MixtureShape(
        count=config["n_routed_experts"],
        choices=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layouts=_LAYOUTS,
        scoring=BiasedChoice(
            groups=config.get("n_group", 1),
            kept_groups=config.get("topk_group", 1),
            renormalises=bool(config.get("norm_topk_prob", True)),
            factor=float(config.get("routed_scaling_factor", 1)),
        ),
        shared=_SHARED,
        shared_width=config["moe_shared_expert_intermediate_size"],
        latent_width=config.get("moe_latent_size") or 0,
        latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
    )
