"""DeepSeek-V3.2: V3 with sparse attention, in which an indexer selects the positions that a token sees."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.kernels.latent import IndexerShape
from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import deepseek_v3
from phalanx.shard.models.mixers.latent_indexer import IndexerSpec

_SPARSE = ("indexed_attention", "deepseek_sparse_attention")
_LETTERS = {"F": "full", "S": "shared"}


def describe(config: Mapping[str, Any]) -> Architecture:
    model = deepseek_v3.describe({**config, "layer_types": None})
    deepseek_v3.per_layer(config, "layer_types", [_SPARSE[0]] * len(model.layers), _SPARSE)
    shape = IndexerShape(
        *(config[key] for key in ("index_n_heads", "index_head_dim", "qk_rope_head_dim", "index_topk"))
    )
    indexer, own = IndexerSpec(shape, bool(config.get("indexer_rope_interleave"))), _has_own_indexer(config)
    # A model can be told to share selections after training, and its checkpoint then still has every indexer.
    shared = "|".join(str(layer) for layer, has_own in enumerate(own) if not has_own)
    model = replace(model, names=Names(unused=rf"layers\.({shared})\.self_attn\.indexer\." if shared else ""))
    return model.with_mixers(is_sparse=True, indexer=[indexer if has_own else None for has_own in own])


def _has_own_indexer(config: Mapping[str, Any]) -> list[bool]:
    """The other layers reuse the latest selection."""
    step, offset = max(config.get("index_topk_freq") or 1, 1), config.get("index_skip_topk_offset", 2)
    periodic = ["S" if max(layer - offset + 1, 0) % step else "F" for layer in range(config["num_hidden_layers"])]
    usual = [_LETTERS.get(kind, kind) for kind in config.get("index_topk_pattern") or periodic]
    kinds = deepseek_v3.per_layer(config, "indexer_types", usual, ("full", "shared"))
    if kinds[0] != "full":
        raise ConfigError(
            "The model's indexer_types start with 'shared', and no earlier layer has a selection to share."
        )
    return [kind == "full" for kind in kinds]
