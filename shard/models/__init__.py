"""The model families, by the model_type of their config.json."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import gpt2, internlm2, llama, mistral, phi3, qwen2, qwen3

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    "gpt2": gpt2.describe,
    "internlm2": internlm2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}

# Variants of these families use them, and keep the family's model_type.
_UNIMPLEMENTED = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)


def describe(config_json: str) -> Architecture:
    """Reads a config.json, and refuses anything in it that would change the maths and is not implemented."""
    config = json.loads(config_json)
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise ConfigError(f"The model type {model_type!r} is not supported; Phalanx runs: {', '.join(FAMILIES)}.")
    try:
        _refuse_variants(config)
        return FAMILIES[model_type](config)
    except KeyError as error:
        raise ConfigError(f"The model's config.json lacks {error}.") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(f"The model's config.json has a value of the wrong kind: {error}.") from None


def _refuse_variants(config: Mapping[str, Any]) -> None:
    known = {f"{family}{head}" for family in FAMILIES for head in ("forcausallm", "lmheadmodel")}
    if (classes := config.get("architectures")) and known.isdisjoint(str(name).lower() for name in classes):
        raise ConfigError(
            f"The architecture {', '.join(classes)} is not supported; "
            f"Phalanx runs the causal language models of: {', '.join(FAMILIES)}."
        )
    for name in _UNIMPLEMENTED:
        if config.get(name):
            raise ConfigError(f"The model's config.json sets {name}, which is not supported.")
    if config.get("is_causal") is False:
        raise ConfigError("The model's config.json turns is_causal off, which is not supported.")
