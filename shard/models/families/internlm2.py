"""InternLM2 and 2.5: a Llama under other names, with queries, keys and values interleaved in one projection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture, Names
from phalanx.shard.models.families import llama

_NAMES = Names(
    embedding="tok_embeddings",
    output="output",
    mixer_norm="attention_norm",
    mlp_norm="ffn_norm",
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
)


def describe(config: Mapping[str, Any]) -> Architecture:
    model = llama.describe({**config, "attention_bias": config.get("bias", True)})
    return replace(model, names=_NAMES).with_mixers(qkv=("attention.wqkv",), interleaved_qkv=True, out="attention.wo")
