"""A config.json as one flat set of settings for its language model. The scheduler and the shards must read it alike."""

from collections.abc import Mapping
from typing import Any

# transformers' defaults.
_GEMMA4 = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
}
_GEMMA4_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000},
}

# Published Gemma 3 configs leave out whatever equals transformers' default.
_GEMMA3 = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}

# So do SmolVLM2's.
_LLAMA = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN_VL = {"rope_theta": 1_000_000, "rms_norm_eps": 1e-5, "max_position_embeddings": 32_768}
_OF_THE_WHOLE = ("model_type", "architectures", "dtype", "torch_dtype", "quantization_config", "eos_token_id")
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Applying it again changes nothing."""
    match config.get("model_type"):
        case "gemma3" | "gemma3_text":
            return _gemma3(config)
        case "gemma4" | "gemma4_text" if "local_rope_parameters" not in config:
            return _gemma4(config)
        case "idefics3" | "smolvlm" if "text_model_type" not in config:
            inner = config.get("text_config") or {}
            own = {key: config.get(key) for key in (*_OF_THE_WHOLE, "tie_word_embeddings")}
            return _LLAMA | inner | own | {"text_model_type": inner.get("model_type", "llama")}
        case "qwen2_5_vl" if "mrope_section" not in config:
            return _qwen_vl(config)
        case "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" if "deepstack_layers" not in config:
            return _qwen3_with_images(config)
        case "kimi_k25" if "text_model_type" not in config:
            inner = config.get("text_config") or {}
            return _outer_over_inner(config) | {"text_model_type": inner.get("model_type", "deepseek_v3")}
        case "glm4_moe" | "minimax_m2" | "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            return {**config, **_rescaled(config.get("rope_parameters"), config.get("rope_scaling"))}
    return dict(config)


def _qwen_vl(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 wrote it flat. Its RoPE is of a usual kind, apart from the axes."""
    inner = config.get("text_config") or config
    flat: dict[str, Any] = (
        _QWEN_VL | dict(inner) | {key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None}
    )
    flat["tie_word_embeddings"] = bool(config.get("tie_word_embeddings") or inner.get("tie_word_embeddings"))
    rope = flat.pop("rope_scaling", None) or flat.get("rope_parameters") or {}
    flat["mrope_section"] = rope.get("mrope_section", [16, 24, 24])
    flat["rope_parameters"] = {k: v for k, v in rope.items() if k != "mrope_section" and v != "mrope"}
    return flat


def _outer_over_inner(config: Mapping[str, Any]) -> dict[str, Any]:
    """Outer keys win, so that --hf-overrides and --rope-scaling need not name text_config."""
    inner = config.get("text_config") or {}
    outer = {k: v for k, v in config.items() if k not in ("text_config", "vision_config") and v is not None}
    flat: dict[str, Any] = dict(inner) | outer
    flat |= _rescaled(inner.get("rope_parameters"), inner.get("rope_scaling"))
    flat |= _rescaled(inner.get("rope_parameters") or inner.get("rope_scaling"), outer.get("rope_scaling"))
    return flat


def _qwen3_with_images(config: Mapping[str, Any]) -> dict[str, Any]:
    flat, inner, vision = _outer_over_inner(config), config.get("text_config") or {}, config.get("vision_config") or {}
    flat["tie_word_embeddings"] = bool(config.get("tie_word_embeddings") or inner.get("tie_word_embeddings"))
    has_deepstack = config["model_type"].startswith("qwen3_vl")
    flat["deepstack_layers"] = len(vision.get("deepstack_visual_indexes", (8, 16, 24)) or ()) if has_deepstack else 0
    return flat


def _rescaled(rope: object, scaling: object) -> dict[str, Any]:
    """A rope_scaling replaces all of RoPE's settings, so it must take along those that are not about scaling."""
    if not (scaling and isinstance(rope, Mapping) and isinstance(scaling, Mapping)):
        return {}
    return {"rope_scaling": {key: rope[key] for key in _UNSCALED_ROPE if key in rope} | dict(scaling)}


def _gemma4(config: Mapping[str, Any]) -> dict[str, Any]:
    outer = {key: value for key, value in config.items() if key != "text_config" and value is not None}
    flat: dict[str, Any] = _GEMMA4 | (config.get("text_config") or {}) | outer
    given = flat.get("rope_parameters") or _GEMMA4_ROPES
    by_kind = given if isinstance(given, Mapping) else {}
    flat["rope_parameters"] = by_kind.get("full_attention")
    flat["local_rope_parameters"] = by_kind.get("sliding_attention")
    # Only an image's tokens see ahead, so text is causal.
    if flat.get("use_bidirectional_attention") == "vision":
        del flat["use_bidirectional_attention"]
    # A per_layer_config is refused, unless a family takes it under this name.
    if "per_layer_config" in flat:
        flat["layer_overrides"] = flat.pop("per_layer_config") or {}
    return flat


def _gemma3(config: Mapping[str, Any]) -> dict[str, Any]:
    outer = {key: value for key, value in config.items() if key != "text_config" and value is not None}
    flat: dict[str, Any] = _GEMMA3 | (config.get("text_config") or {}) | outer
    if "full_attention" in (by_kind := flat.get("rope_parameters") or {}):
        flat["rope_parameters"] = by_kind["full_attention"]
        flat["local_rope_parameters"] = by_kind.get("sliding_attention")
    return flat
