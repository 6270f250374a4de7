"""A config.json as one flat set of settings for its language model. The scheduler and the shards must read it alike."""

from collections.abc import Mapping
from typing import Any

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


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Applying it again changes nothing."""
    if config.get("model_type") not in ("gemma3", "gemma3_text"):
        return dict(config)
    outer = {key: value for key, value in config.items() if key != "text_config" and value is not None}
    flat: dict[str, Any] = _GEMMA3 | (config.get("text_config") or {}) | outer
    if "full_attention" in (by_kind := flat.get("rope_parameters") or {}):
        flat["rope_parameters"] = by_kind["full_attention"]
        flat["local_rope_parameters"] = by_kind.get("sliding_attention")
    return flat
