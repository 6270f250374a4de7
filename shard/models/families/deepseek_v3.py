"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts that a sigmoid and a bias choose."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.kernels.experts import Scoring
from phalanx.shard.models.architecture import (
    STACKED_EXPERTS,
    Architecture,
    BiasedChoice,
    ExpertNames,
    LayerSpec,
    MixtureShape,
    PredictionHeadSpec,
)
from phalanx.shard.models.families import llama, qwen2_moe
from phalanx.shard.models.mixers.latent import LatentSpec
from phalanx.shard.models.rope import yarn_score_factor

_MODULE = "mlp.shared_experts."
_SHARED = ExpertNames("", (f"{_MODULE}gate_proj", f"{_MODULE}up_proj"), f"{_MODULE}down_proj")
DEFAULTS = {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}


def describe(config: Mapping[str, Any]) -> Architecture:
    config = {**DEFAULTS, **config}
    return add_experts(describe_dense(config), config, biased_choice(config))


def describe_dense(config: Mapping[str, Any]) -> Architecture:
    """head_dim and num_key_value_heads mean nothing here, and configs disagree on what to put in them."""
    plain_size, rope_size = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    mixer = LatentSpec(
        heads=config["num_attention_heads"],
        query_rank=config["q_lora_rank"] or 0,
        latent_size=config["kv_lora_rank"],
        plain_size=plain_size,
        rope_size=rope_size,
        value_size=config["v_head_dim"],
        scale=(plain_size + rope_size) ** -0.5 * yarn_score_factor(config),
        pairs_neighbours=bool(config.get("rope_interleave", True)),
        has_bias=bool(config.get("attention_bias")),
    )
    model = llama.describe({**config, "head_dim": rope_size, "num_key_value_heads": None})
    return model.with_mixer_in([True] * len(model.layers), mixer)


def describe_head(model: Architecture, config: Mapping[str, Any]) -> PredictionHeadSpec:
    """Also GLM's. Under sparse attention it has an indexer of its own, as the model's first layer always does."""
    require_head(model.draft_layers, "num_nextn_predict_layers")
    return PredictionHeadSpec((LayerSpec(model.layers[0].mixer, model.head_mlp),))


def require_head(count: object, setting: str) -> None:
    if not count:
        raise ConfigError(f"The model has no prediction head: {setting} is 0 or absent in its config.json.")


def biased_choice(config: Mapping[str, Any]) -> BiasedChoice:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    return BiasedChoice(
        groups=config.get("n_group") or 1,
        kept_groups=config.get("topk_group") or 1,
        renormalises=bool(config.get("norm_topk_prob", True)),
        factor=float(config.get("routed_scaling_factor", 1)),
    )


def add_experts(model: Architecture, config: Mapping[str, Any], scoring: Scoring | BiasedChoice) -> Architecture:
    """The shared experts are one wider MLP."""
    require(config, mlp_bias=False)
    experts = MixtureShape(
        count=config.get("num_local_experts") or config["n_routed_experts"],
        choices=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layouts=(qwen2_moe.PUBLISHED, STACKED_EXPERTS),
        scoring=scoring,
        shared=_SHARED,
        shared_width=config["moe_intermediate_size"] * (config.get("n_shared_experts", 1) or 0),
    )
    first, step = config["first_k_dense_replace"] or 0, config.get("moe_layer_freq", 1)
    usual = ["dense" if layer < first or layer % step else "sparse" for layer in range(len(model.layers))]
    kinds = per_layer(config, "mlp_layer_types", usual, ("dense", "sparse"))
    return model.with_experts(experts, {layer for layer, kind in enumerate(kinds) if kind == "dense"})


def require(config: Mapping[str, Any], **settings: object) -> None:
    """Refuses a config that gives one of these settings another value."""
    for name, value in settings.items():
        if (given := config.get(name)) not in (None, value):
            raise ConfigError(
                f"The model's config.json sets {name} to {given!r}, which is not supported; "
                f"Phalanx has {value!r} for {config['model_type']}."
            )


def per_layer(config: Mapping[str, Any], name: str, usual: list[Any], known: tuple[object, ...]) -> list[Any]:
    """The config's list of each layer's kind, or else `usual`."""
    kinds = list(config.get(name) or usual)
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ConfigError(
            f"The model's {name} has {unknown[0]!r}, which is not supported; Phalanx has {', '.join(map(str, known))}."
        )
    if len(kinds) != (count := config["num_hidden_layers"]):
        raise ConfigError(f"The model's config.json has {len(kinds)} {name} for {count} layers.")
    return kinds
