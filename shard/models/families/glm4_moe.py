"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary attention whose RoPE turns part of a head."""

from collections.abc import Mapping
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import deepseek_v3, llama
from phalanx.shard.models.mixers.attention import QK_NORMS

_DEFAULTS = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}


def describe(config: Mapping[str, Any]) -> Architecture:
    config = {**_DEFAULTS, **config}
    model = llama.describe(config, partial_rope=True)
    model = model.with_mixers(out_bias=False, head_norms=QK_NORMS if config.get("use_qk_norm") else ())
    return deepseek_v3.add_experts(model, config, deepseek_v3.biased_choice(config))
