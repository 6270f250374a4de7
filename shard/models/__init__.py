"""The model families, by the model_type of their config.json."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats.text_config import text_config
from phalanx.shard.models.architecture import Architecture, PredictionHeadSpec
from phalanx.shard.models.encoders import bert
from phalanx.shard.models.families import (
    deepseek_v2,
    deepseek_v3,
    deepseek_v32,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    idefics3,
    internlm2,
    kimi_k25,
    lfm2,
    llama,
    mimo,
    minimax_m2,
    mistral,
    mixtral,
    molmo,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen3_vl_moe,
    smollm3,
)
from phalanx.shard.models.foreign import config as foreign
from phalanx.shard.models.mixers.attention import AttentionSpec
from phalanx.shard.models.mixers.latent import LatentSpec

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    "deepseek_v2": deepseek_v2.describe,
    "deepseek_v3": deepseek_v3.describe,
    "deepseek_v32": deepseek_v32.describe,
    "gemma2": gemma2.describe,
    "gemma3": gemma3.describe,
    "gemma3_text": gemma3.describe,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe,
    "glm4_moe": glm4_moe.describe,
    "glm4_moe_lite": glm4_moe_lite.describe,
    "glm_moe_dsa": glm_moe_dsa.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granitemoe.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "idefics3": idefics3.describe,
    "internlm2": internlm2.describe,
    "kimi_k2": deepseek_v3.describe,
    "kimi_k25": kimi_k25.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "mimo": mimo.describe,
    "minimax_m2": minimax_m2.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "molmo": molmo.describe,
    "nemotron_h": nemotron_h.describe,
    "olmo2": olmo2.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
    "qwen2_moe": qwen2_moe.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5_moe.describe,
    "qwen3_5_moe_text": qwen3_5_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl_moe.describe,
    "smollm3": smollm3.describe,
    "smolvlm": idefics3.describe,
}

ENCODERS: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    "bert": bert.describe,
    "camembert": bert.describe_roberta,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
}
"""The scheduler has their names too, in phalanx/formats/sentence_model.py."""

HEADS: dict[str, Callable[[Architecture, Mapping[str, Any]], PredictionHeadSpec]] = {
    "deepseek_v3": deepseek_v3.describe_head,
    "deepseek_v32": deepseek_v3.describe_head,
    "glm4_moe": deepseek_v3.describe_head,
    "glm4_moe_lite": deepseek_v3.describe_head,
    "glm_moe_dsa": deepseek_v3.describe_head,
    "nemotron_h": nemotron_h.describe_head,
    "qwen3_5": qwen3_next.describe_head,
    "qwen3_5_moe": qwen3_next.describe_head,
    "qwen3_5_moe_text": qwen3_next.describe_head,
    "qwen3_5_text": qwen3_next.describe_head,
    "qwen3_next": qwen3_next.describe_head,
}
"""The families whose multi-token prediction heads we run."""

# Variants of our families use these settings, and keep the family's model_type.
_UNIMPLEMENTED = (
    "add_cross_attention",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
"""The names that families give their count of layers for multi-token prediction."""


def describe(config_json: str, implementation: str = "phalanx", pools: bool = False) -> Architecture:
    """Reads a config.json, and refuses anything in it that would change the maths and is not implemented.

    `implementation` is --model-impl. `pools` says that the model is to give embeddings or scores, and no text.
    """
    config = text_config(as_written := json.loads(config_json))
    model_type = str(config.get("model_type"))
    if pools and model_type not in FAMILIES | ENCODERS:
        raise ConfigError(
            f"The model type {model_type!r} is not supported for embeddings or scores; "
            f"Phalanx runs the encoders {', '.join(ENCODERS)}, and the decoders {', '.join(FAMILIES)}."
        )
    if pools and implementation == "transformers":
        raise ConfigError("Embeddings and scores cannot run through transformers' code; drop --model-impl.")
    if pools and model_type in ENCODERS:
        with _explaining_config():
            return ENCODERS[model_type](config)
    if implementation == "transformers" or (implementation == "auto" and model_type not in FAMILIES):
        return _with_draft_layers(foreign.describe(as_written, is_native=model_type in FAMILIES), config)
    if model_type not in FAMILIES:
        raise ConfigError(f"The model type {model_type!r} is not supported; Phalanx runs: {', '.join(FAMILIES)}.")
    with _explaining_config():
        _refuse_other_heads(config, pools)
        model = FAMILIES[model_type](config)
    # A model that pools is often saved with no output matrix. With tied embeddings, one is read only if it is there.
    model = replace(model, tied_embeddings=True) if pools else model
    is_read = {
        "attn_logit_softcapping": any(getattr(mixer, "score_cap", 0) for mixer in model.mixers.values()),
        "final_logit_softcapping": model.logit_cap,
        "index_topk": any(getattr(mixer, "indexer", None) for mixer in model.mixers.values()),
        "num_experts": model.reads_experts,
        "num_local_experts": model.reads_experts,
    }
    for name in (*_UNIMPLEMENTED, *(name for name in is_read if not is_read[name])):
        if config.get(name):
            raise ConfigError(f"The model's config.json sets {name}, which is not supported.")
    if config.get("is_causal") is False:
        raise ConfigError("The model's config.json turns is_causal off, which is not supported.")
    _check_mixers(model)
    return _with_head(_with_draft_layers(model, config), config)


@contextlib.contextmanager
def _explaining_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ConfigError(f"The model's config.json lacks {error}.") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(f"The model's config.json has a value of the wrong kind: {error}.") from None


def _check_mixers(model: Architecture) -> None:
    attends = [isinstance(mixer, AttentionSpec | LatentSpec) for mixer in model.mixers.values()]
    # Sequences are admitted, cached and mirrored by their KV blocks.
    if not any(attends):
        raise ConfigError("The model has no attention layer, which is not supported; Phalanx needs at least one.")
    if model.rope.switch and not all(attends):
        raise ConfigError("RoPE scaling that depends on a sequence's length is not supported with recurrent layers.")


def _with_draft_layers(model: Architecture, config: Mapping[str, Any]) -> Architecture:
    count = next((config[name] for name in _DRAFT_LAYERS if config.get(name)), None)
    return replace(model, draft_layers=min(count, len(model.layers))) if isinstance(count, int) else model


def _with_head(model: Architecture, config: Mapping[str, Any]) -> Architecture:
    """A model runs without its head, so a fault in the head's settings is only noted."""
    if (family := config["model_type"]) not in HEADS:
        return replace(model, head=f"Phalanx has no prediction head for {family}; it has those of {', '.join(HEADS)}.")
    try:
        return replace(model, head=HEADS[family](model, config))
    except ConfigError as error:
        return replace(model, head=str(error))
    except StopIteration:
        return replace(model, head="A prediction head repeats a layer with attention, and the model has none.")


def _refuse_other_heads(config: Mapping[str, Any], pools: bool) -> None:
    heads = ["forcausallm", "lmheadmodel", "forconditionalgeneration"]
    heads += ["model", "forsequenceclassification"] if pools else []
    known = {f"{family.replace('_', '')}{head}" for family in FAMILIES for head in heads}
    # Molmo was first published under the name of its ancestor.
    known |= {"olmoforcausallm"} if config["model_type"] == "molmo" else set()
    classes = config.get("architectures")
    if classes and known.isdisjoint(str(name).lower().replace("_", "") for name in classes):
        raise ConfigError(
            f"The architecture {', '.join(classes)} is not supported; "
            f"Phalanx runs the causal language models of: {', '.join(FAMILIES)}."
        )
