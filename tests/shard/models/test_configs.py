import json
import re

import pytest

from phalanx.errors import ConfigError
from phalanx.formats import rope_config
from phalanx.shard import models

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 8,
    "vocab_size": 8,
    "max_position_embeddings": 4096,
}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2}
FACTORS = {"short_factor": [1] * 4, "long_factor": [2] * 4}


def describe(**changes):
    return models.describe(json.dumps(LLAMA | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({**GPT2, "activation_function": "gelu"}, "'gelu' is not supported"),
        ({**GPT2, "add_cross_attention": True}, "sets add_cross_attention"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "sets dual_chunk_attention_config"),
        ({"rope_interleaved": True}, "sets rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.4}, "partial_rotary_factor 0.4"),
        ({"rope_scaling": {"type": "mrope"}}, "'mrope' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2, "alpha": 1000}}, "have alpha"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "have full_attention"),
        ({"rope_scaling": {"type": "linear"}}, "None for the factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "lacks 'low_freq_factor'"),
        ({"rope_scaling": {"type": "longrope", **FACTORS, "long_factor": [2]}}, "long_factor must be 4 positive"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_theta": -1}, "-1 for rope_theta"),
        ({"sliding_window": 64}, "sets sliding_window"),
        ({"model_type": "mistral", "sliding_window": "64"}, "'64' for sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "'linear_attention' is not supported"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        ({"model_type": "gpt2"}, "lacks 'n_layer'"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"head_dim": 7}, "odd size 7"),
        ({"intermediate_size": 0}, "0 for its mlp size"),
        ({"hidden_size": "16"}, "wrong kind"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(changes, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        describe(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LLaMAForCausalLM"], "rope_scaling": None, "rope_interleaved": False},
        {"sliding_window": 4096},
        {"sliding_window": 64, "use_sliding_window": False},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 70},
    ],
)
def test_settings_with_no_effect_are_accepted(changes):
    assert not any(layer.mixer.window for layer in describe(**changes).layers)


def test_a_missing_key_has_the_default_of_its_family():
    assert [layer.mixer.window for layer in describe(model_type="mistral").layers] == [4096, 4096]
    assert describe(model_type="qwen3").mixers[0].head_size == 128
    assert describe(model_type="phi3").norm_eps == 1e-5
    assert describe(model_type="internlm2").mixers[0].qkv_bias


@pytest.mark.parametrize(
    ("changes", "positions", "switch"),
    [
        ({}, 4096, None),
        ({**GPT2, "n_positions": 512}, 512, None),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 16384, None),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 8192, rope_config.RopeSwitch(4096, recomputes=False)),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}}, 4096, None),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 16384, None),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}}, 8192, None),
        (
            {"model_type": "phi3", "original_max_position_embeddings": 64, "rope_scaling": {"type": "yarn", **FACTORS}},
            4096,
            rope_config.RopeSwitch(64, recomputes=True),
        ),
    ],
)
def test_the_context_follows_the_rope_scaling(changes, positions, switch):
    assert rope_config.max_positions(LLAMA | changes) == positions
    assert rope_config.rope_switch(LLAMA | changes) == switch
