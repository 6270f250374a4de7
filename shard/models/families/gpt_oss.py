"""gpt-oss: experts with biases and a clamped activation, attention sinks, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import STACKED_EXPERTS, Architecture, MixtureShape
from phalanx.shard.models.families import llama
from phalanx.shard.models.mixers.attention import every_nth_full, read_windows

_LAYOUT = replace(STACKED_EXPERTS, router="mlp.router", interleaved=True, transposed=True)
_DEFAULTS = {"head_dim": 64, "attention_bias": True, "rope_theta": 150_000, "rms_norm_eps": 1e-5}


def describe(config: Mapping[str, Any]) -> Architecture:
    counts = config["num_local_experts"], config.get("num_experts_per_tok", 4)
    gate = float(config.get("swiglu_alpha", 1.702)), float(config.get("swiglu_limit", 7))
    model = replace(llama.describe_shape({**_DEFAULTS, **config}), mlp_bias=True, activation=("clamped_gate", gate))
    windows = read_windows(config, config.get("sliding_window", 128), every_nth_full(config, 2))
    experts = MixtureShape(*counts, config["intermediate_size"], (_LAYOUT,))
    return model.with_mixers(window=windows, sinks="self_attn.sinks").with_experts(experts)
