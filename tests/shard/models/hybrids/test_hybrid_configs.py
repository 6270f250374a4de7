"""What the shards and the scheduler read from the configs of hybrid models."""

import json
import math
import re
import shutil

import pytest

from phalanx.errors import ConfigError
from phalanx.formats.text_config import text_config
from phalanx.scheduler.config import Config
from phalanx.scheduler.loading import load_model
from phalanx.shard import models
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.models import save_tiny_llama

SIZES = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 8,
    "vocab_size": 300,
}
LAYERS = SIZES | {"num_hidden_layers": 4}
QWEN = LAYERS | {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
NEMOTRON = SIZES | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*E-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 8,
}
LFM2 = LAYERS | {"model_type": "lfm2", "full_attn_idxs": [2]}
SMOLLM3 = LAYERS | {"model_type": "smollm3"}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
ROPE = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.5, "mrope_section": [22, 21, 21]}
NESTED = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": QWEN
    | {"dtype": "float16", "eos_token_id": 7, "max_position_embeddings": 512, "rope_parameters": ROPE},
}


def describe(config):
    return models.describe(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN | {"num_hidden_layers": 3}, "no attention layer"),
        (LAYERS | {"model_type": "granitemoehybrid", "mamba_n_heads": 4}, "no attention layer"),
        (NEMOTRON | {"hybrid_override_pattern": "E-"}, "no attention layer"),
        (QWEN | {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention' is not supported"),
        (QWEN | {"layer_types": ["full_attention"]}, "1 layer_types for 4 layers"),
        (QWEN | {"linear_num_key_heads": 3}, "4 recurrent heads do not divide among 3 groups"),
        (QWEN | {"linear_key_head_dim": 0}, "0 for its key size"),
        (QWEN | {"output_gate_type": "sigmoid"}, "'sigmoid' is not supported"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X"}, "'X' is not supported"),
        (NEMOTRON | {"mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu' is not supported"),
        (NEMOTRON | {"mlp_bias": True}, "sets mlp_bias"),
        (NEMOTRON | {"sliding_window": 64}, "sets sliding_window"),
        (NEMOTRON | {"n_group": 4}, "3 of 6 experts from 1 of 4 equal groups"),
        (NEMOTRON | {"n_group": 3}, "3 of 6 experts from 1 of 3 equal groups"),
        (NEMOTRON | {"moe_latent_size": -1}, "-1 for its latent size"),
        (NEMOTRON | {"time_step_limit": [2, 1]}, "[2, 1] for time_step_limit"),
        (LFM2 | {"conv_L_cache": 1}, "1 for its convolution's width"),
        (LFM2 | DYNAMIC, "not supported with recurrent layers"),
        (SMOLLM3 | DYNAMIC, "not supported for SmolLM3"),
        (SMOLLM3 | {"no_rope_layers": [1]}, "1 no_rope_layers for 4 layers"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        describe(config)


@pytest.mark.parametrize("limit", [math.inf, 1e308, {"__float__": "Infinity"}])
def test_each_spelling_of_no_limit_on_mambas_step(limit):
    assert describe(NEMOTRON | {"time_step_limit": [0.0, limit]}).mixers[0].step_limits == (0, math.inf)


def test_a_missing_key_has_the_default_of_its_family():
    assert [bool(mixer.rope) for mixer in describe(SMOLLM3).mixers.values()] == [False, False, False, True]
    assert len(describe(QWEN).rope.frequencies) == 32
    # LFM2-350M's sizes.
    assert describe(LFM2 | {"block_ff_dim": 6656}).layers[0].mlp.width == 4608


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("tokenizer"), num_hidden_layers=1)
    (folder / "generation_config.json").unlink()
    return folder


@pytest.fixture
def read(tokenizer_folder, tmp_path):
    def read(config, **flags):
        shutil.copytree(tokenizer_folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_model(Config.of(str(tmp_path), language_model_only=True, **flags).model)[0]

    return read


def test_the_scheduler_reads_a_nested_config(read):
    model = read(NESTED)
    assert (model.max_positions, model.checkpoint_dtype, model.eos_token_ids) == (512, "float16", {7, 256})
    assert text_config(text_config(NESTED)) == text_config(NESTED)


@pytest.mark.parametrize("config", [NESTED, NESTED["text_config"]], ids=["nested", "flat"])
def test_rope_scaling_from_a_flag_keeps_the_other_rope_settings(read, config):
    model = read(config, rope_scaling='{"type": "yarn", "factor": 4.0}')
    plain, scaled = describe(config).rope, models.describe(model.config_json).rope
    assert (model.max_positions, scaled.sections) == (2048, (22, 21, 21))
    assert scaled.frequencies[-1] == pytest.approx(plain.frequencies[-1] / 4)


def test_a_list_of_layers_needs_no_count(read):
    """As in Nemotron 3 Ultra."""
    config = {name: value for name, value in NEMOTRON.items() if name != "hybrid_override_pattern"}
    config |= {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "max_position_embeddings": 4096}
    model = read(config | {"time_step_limit": [0.0, math.inf]})
    assert (model.max_positions, models.describe(model.config_json).layers) == (4096, describe(NEMOTRON).layers)


def test_modelopt_is_found_even_if_only_its_own_file_names_it(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert read_scheme(json.loads(read(NEMOTRON).config_json), "modelopt_fp4").bits == 4
