"""BERT, and RoBERTa with its multilingual kin: learned positions, token types, and a layer norm after each sum."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.shard.models.architecture import Architecture, EncoderSpec, LayerSpec, MlpShape, Names, check_sizes
from phalanx.shard.models.rope import Rope

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "exact_gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
}
_HEADS = ("model", "formaskedlm", "forpretraining", "forsequenceclassification")
_CLASSES = {f"{family}{head}" for family in ("bert", "roberta", "xlmroberta", "camembert") for head in _HEADS}
_LARGEST_HEAD = 256
"""The kernels hold a tile of heads on the stack, or in registers."""


def describe(config: Mapping[str, Any]) -> Architecture:
    return _describe(config, "bert.", ("bert.pooler.dense", "classifier"), first_position=0)


def describe_roberta(config: Mapping[str, Any]) -> Architecture:
    """Its positions start after the id of its padding token."""
    padding = config.get("pad_token_id")
    first_position = (1 if padding is None else padding) + 1
    check_sizes(first_position=first_position)
    return _describe(config, "roberta.", ("classifier.dense", "classifier.out_proj"), first_position)


def _describe(config: Mapping[str, Any], base: str, classifier: tuple[str, str], first_position: int) -> Architecture:
    _refuse_variants(config)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    positions, token_types = config.get("max_position_embeddings", 512), config.get("type_vocab_size", 2)
    check_sizes(hidden_size=width, heads=heads, positions=positions - first_position, token_types=token_types)
    if width % heads or width // heads > _LARGEST_HEAD:
        raise ConfigError(
            f"The model's config.json divides a hidden size of {width} among {heads} heads; "
            f"Phalanx needs equal heads of at most {_LARGEST_HEAD}."
        )
    return Architecture(
        layers=LayerSpec(None, MlpShape(config["intermediate_size"])).times(config["num_hidden_layers"]),
        hidden_size=width,
        embedding_rows=config["vocab_size"],
        norm_eps=float(config.get("layer_norm_eps", 1e-12)),
        rope=Rope.none(2),
        tied_embeddings=False,
        mlp_bias=True,
        names=Names(
            base=base,
            # Heads of pre-training, and the pooler, which only a classifier reads.
            unused=r"^(cls|lm_head)\.|(^|\.)pooler\.|\.token_type_ids$",
            embedding="embeddings.word_embeddings",
            positions="embeddings.position_embeddings",
            layers="encoder.layer",
        ),
        learned_positions=positions,
        layer_norm=True,
        activation=(_ACTIVATIONS[config.get("hidden_act", "gelu")], ()),
        head="An encoder has no prediction head.",
        encoder=EncoderSpec(heads, token_types, first_position, classifier),
    )


def _refuse_variants(config: Mapping[str, Any]) -> None:
    classes = config.get("architectures")
    if classes and _CLASSES.isdisjoint(str(name).lower() for name in classes):
        raise ConfigError(
            f"The architecture {', '.join(classes)} is not supported; "
            "Phalanx runs plain encoders and those that classify a whole sequence."
        )
    if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
        raise ConfigError(f"The position_embedding_type {kind!r} is not supported; Phalanx has absolute for encoders.")
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise ConfigError(
            f"The activation {activation!r} is not supported; Phalanx has {', '.join(_ACTIVATIONS)} for encoders."
        )
    for name in ("is_decoder", "add_cross_attention"):
        if config.get(name):
            raise ConfigError(f"The model's config.json sets {name}, which is not supported.")
