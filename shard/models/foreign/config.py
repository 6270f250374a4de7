"""Decides from a config.json alone whether transformers' code for a model can run on our attention."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from phalanx.errors import ConfigError, first_line
from phalanx.formats.rope_config import rope_switch
from phalanx.shard.models.architecture import Architecture, LayerSpec
from phalanx.shard.models.mixers.attention import AttentionSpec
from phalanx.shard.models.rope import Rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_RECURRENT = ("state_size", "mamba_d_state", "lru_width")
_OTHER_ATTENTION = (
    "kv_lora_rank",
    "num_kv_shared_layers",
    "attention_chunk_size",
    "alibi",
    "use_bidirectional_attention",
)
_ONLY_ATTENTION = "and through transformers Phalanx runs only full and sliding-window attention"
_ONE_SHAPE = "and Phalanx's KV cache has one shape for all layers"


def open_config(settings: Mapping[str, Any]) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING

    # Matrices are read by our code, which knows the quantisation.
    plain = {key: value for key, value in settings.items() if key != "quantization_config"}
    config: PreTrainedConfig = CONFIG_MAPPING[settings["model_type"]].from_dict(plain)
    return config


def describe(settings: Mapping[str, Any], is_native: bool = False) -> Architecture:
    """`is_native` says that Phalanx has its own code for the model, which a refusal then points to."""
    import transformers

    model_type = str(settings.get("model_type"))

    def refuse(reason: str) -> NoReturn:
        if is_native:
            raise ConfigError(
                f"The model type {model_type!r} cannot run through transformers: {reason}. "
                "Drop --model-impl, since Phalanx has its own code for this model."
            )
        raise ConfigError(
            f"The model type {model_type!r} is not supported: {reason}. See docs/models.md for those that are."
        )

    if model_type not in transformers.CONFIG_MAPPING:
        refuse(f"Phalanx has no code for it, and nor has transformers {transformers.__version__}")
    try:
        config: Any = open_config(settings)
    except Exception as error:
        raise ConfigError(f"transformers cannot read the model's config.json: {first_line(error)}") from None
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or is_masked or not getattr(config, "is_causal", True):
        refuse("it is an encoder, or has one, and Phalanx runs only decoders")
    if (text := config.get_text_config()) is not config:
        nested = "its language model is one part of a larger model, and Phalanx has no code to take it out"
        refuse(_unusual_layers(text, settings.get("text_config") or {}) or nested)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        refuse("it is not a causal language model")
    code: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if config.architectures and code.__name__.lower() not in map(str.lower, config.architectures):
        refuse(f"its architecture is {', '.join(config.architectures)}, and only {code.__name__} generates text")
    if reason := _unusual_layers(config, settings):
        refuse(reason)
    if not code._supports_attention_backend:
        refuse("transformers' code for it cannot take another implementation of attention")
    if rope_switch(settings):
        refuse("its RoPE depends on a sequence's length, which transformers would take from the whole batch")
    heads, kinds = config.num_attention_heads, getattr(config, "layer_types", None) or []
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    window = min(getattr(config, "sliding_window", None) or 0, 2**30)
    kv_heads = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or heads
    score_cap = getattr(config, "attn_logit_softcapping", None) or 0
    attention = AttentionSpec(heads, kv_heads, head_size, score_cap=score_cap)
    return Architecture(
        layers=LayerSpec(attention, None).times(config.num_hidden_layers),
        hidden_size=config.hidden_size,
        embedding_rows=config.vocab_size,
        norm_eps=1e-6,
        rope=Rope.none(head_size),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        foreign_config=settings,
    ).with_mixers(window=[window * (kind == "sliding_attention") for kind in kinds] or window)


def _unusual_layers(config: Any, as_written: Mapping[str, Any]) -> str:
    """What a language model has that our attention and KV cache cannot do, or ""."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention", "mlp", "moe"}
    if kinds or any(hasattr(config, name) for name in _RECURRENT):
        return f"it has {' and '.join(sorted(kinds)) or 'recurrent'} layers, {_ONLY_ATTENTION}"
    if (wide := as_written.get("global_head_dim")) not in (None, usual := as_written.get("head_dim")):
        return f"its attention heads have the size {usual} in some layers and {wide} in others, {_ONE_SHAPE}"
    if as_written.get("per_layer_config"):
        return f"its layers have settings of their own (per_layer_config), {_ONE_SHAPE}"
    if not hasattr(config, "num_attention_heads") or {"mlp", "moe"} & set(getattr(config, "layer_types", None) or ()):
        return f"it has layers with no attention, {_ONLY_ATTENTION}"
    if found := [name for name in _OTHER_ATTENTION if getattr(config, name, None)]:
        return f"its config.json sets {found[0]}, and Phalanx has only ordinary attention"
    return ""
