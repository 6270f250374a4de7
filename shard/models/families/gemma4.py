"""Gemma 4's language model. Its sliding and full layers have heads of different shapes, and each kind has its own RoPE.

gemma4_layers.py has the parts of a layer that no other family has.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, ExpertNames, LayerSpec, MixtureShape, MlpShape, check_sizes
from phalanx.shard.models.families import gemma2
from phalanx.shard.models.families.gemma4_layers import Gemma4Extension
from phalanx.shard.models.mixers.attention import QK_NORMS, AttentionSpec, read_windows
from phalanx.shard.models.rope import Rope

_TOWERS = r"(^|\.)(vision_tower|audio_tower|embed_vision|embed_audio)\."
_KEYS_AS_VALUES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj")
_LAYOUTS = (
    ExpertNames("router.proj", ("experts.gate_up_proj",), "experts.down_proj", stacked=True),
    # Quantisers give each expert a module.
    *(
        ExpertNames("router.proj", (f"{expert}.gate_proj", f"{expert}.up_proj"), f"{expert}.down_proj")
        for expert in ("experts.{}", "moe.experts.{}")
    ),
)


def describe(config: Mapping[str, Any]) -> Architecture:
    gemma2.check_activation(config)
    check_sizes(layers=config["num_hidden_layers"], hidden_size=config["hidden_size"])
    mixers = _attention(config)
    sharing = [layer for layer, mixer in enumerate(mixers) if mixer.cache_layer is not None]
    doubled = sharing if config.get("use_double_wide_mlp") else ()
    mlps = [MlpShape(config["intermediate_size"] * (2 if layer in doubled else 1)) for layer in range(len(mixers))]
    # Published checkpoints have these tensors even in the layers that compute no keys and values.
    unused = [_TOWERS, *(rf"(^|\.)layers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in sharing)]
    assert mixers[-1].rope
    return Architecture(
        layers=tuple(map(LayerSpec, mixers, mlps)),
        hidden_size=config["hidden_size"],
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=mixers[-1].rope,
        tied_embeddings=config.get("tie_word_embeddings", True),
        names=replace(
            gemma2.NAMES, other_bases=("model.language_model.", "language_model.model."), unused="|".join(unused)
        ),
        activation=("gelu_gate", ()),
        reads_experts=True,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=float(config.get("final_logit_softcapping") or 0),
        extension=_extension(config),
    )


def _attention(config: Mapping[str, Any]) -> list[AttentionSpec]:
    windows, has_bias = _windows(config), bool(config.get("attention_bias"))
    rope = functools.cache(functools.partial(_rope, config))
    specs = [
        AttentionSpec(
            config["num_attention_heads"],
            kv_heads,
            head_size,
            window,
            scale=1.0,
            qkv=_KEYS_AS_VALUES if config.get("attention_k_eq_v") and not window else AttentionSpec.qkv,
            qkv_bias=has_bias,
            out_bias=has_bias,
            head_norms=QK_NORMS,
            norms_values=True,
        )
        for window, (kv_heads, head_size) in zip(windows, _head_shapes(config, windows), strict=True)
    ]
    specs = [replace(spec, rope=rope(bool(spec.window), spec.head_size)) for spec in specs]
    return _share_caches(specs, config.get("num_kv_shared_layers") or 0)


def _windows(config: Mapping[str, Any]) -> list[int]:
    pattern = ["sliding_attention"] * 5 + ["full_attention"]
    kinds = config.get("layer_types") or [pattern[layer % 6] for layer in range(config["num_hidden_layers"])]
    # transformers gives the last layer full attention, whatever the config says.
    return [*read_windows({**config, "layer_types": kinds}, config.get("sliding_window", 512))[:-1], 0]


def _head_shapes(config: Mapping[str, Any], windows: list[int]) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size. transformers saves those of full layers as a per_layer_config."""
    usual = {"num_key_value_heads": config["num_key_value_heads"], "head_dim": config.get("head_dim", 256)}
    if "layer_overrides" in config:
        overrides = {int(layer): dict(own) for layer, own in dict(config["layer_overrides"]).items()}
    else:
        full = {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        overrides = {layer: full for layer, window in enumerate(windows) if not window}
    for layer, own in overrides.items():
        if not 0 <= layer < len(windows):
            raise ConfigError(f"The model's per_layer_config names layer {layer}, and there are {len(windows)} layers.")
        if unknown := sorted(own.keys() - usual.keys()):
            raise ConfigError(f"The model's per_layer_config sets {', '.join(unknown)}, which is not supported.")
    settings = (usual | overrides.get(layer, {}) for layer in range(len(windows)))
    return [(own["num_key_value_heads"], own["head_dim"]) for own in settings]


def _rope(config: Mapping[str, Any], slides: bool, head_size: int) -> Rope:
    settings = config["local_rope_parameters" if slides else "rope_parameters"]
    if config.get("rope_scaling") or not settings:
        raise ConfigError(
            "Gemma 4 has a RoPE for each kind of layer, so its config.json needs rope_parameters with "
            "full_attention and sliding_attention, and no rope_scaling."
        )
    rope = Rope.from_config({**config, "rope_parameters": settings}, head_size)
    if rope.switch:
        raise ConfigError("RoPE scaling that depends on a sequence's length is not supported for Gemma 4.")
    return rope


def _share_caches(specs: list[AttentionSpec], count: int) -> list[AttentionSpec]:
    """Each of the last `count` layers reads the cache of the last layer of its kind that has one."""
    if not 0 <= count < len(specs):
        raise ConfigError(f"The model's config.json has {count} for num_kv_shared_layers, and {len(specs)} layers.")
    layers = specs[: len(specs) - count]
    sources = {(spec.window, spec.kv_heads, spec.head_size): layer for layer, spec in enumerate(layers)}
    for spec in specs[len(layers) :]:
        if (source := sources.get((spec.window, spec.kv_heads, spec.head_size))) is None:
            raise ConfigError(
                f"The model's num_kv_shared_layers leaves layer {len(layers)} with no earlier layer of its kind "
                "whose keys and values it could read."
            )
        layers.append(replace(spec, cache_layer=source))
    return layers


def _extension(config: Mapping[str, Any]) -> Gemma4Extension:
    experts = None
    if config.get("enable_moe_block"):
        experts = MixtureShape(
            config["num_experts"], config["top_k_experts"], config["moe_intermediate_size"], _LAYOUTS
        )
    if not (width := config.get("hidden_size_per_layer_input", 256)):
        return Gemma4Extension(experts)
    check_sizes(hidden_size_per_layer_input=width)
    if (rows := config.get("vocab_size_per_layer_input", 262_144)) < config["vocab_size"]:
        raise ConfigError(
            f"The model's vocab_size_per_layer_input is {rows}, so some of its {config['vocab_size']} tokens "
            "have no per-layer input."
        )
    return Gemma4Extension(experts, width, rows)
