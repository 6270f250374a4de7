"""What the configs of DeepSeek, Kimi, GLM and MiniMax mean, to a shard and to the scheduler."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from phalanx.errors import ConfigError
from phalanx.formats.text_config import text_config
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.shard import models
from phalanx.shard.models.architecture import MlpShape
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.mixers import RankShare
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.test_published import META, Recorder, Shapes

YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}


def describe(model_type, *dropped, **changes):
    """transformers' defaults are the dimensions of each family's first published model."""
    config = AutoConfig.for_model(model_type).to_dict()
    return models.describe(json.dumps({k: v for k, v in config.items() if k not in dropped} | changes))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "sets scoring_func to 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "sets topk_method to 'greedy'"),
        ("deepseek_v3", {"n_group": 7}, "4 of 7 equal groups"),
        ("deepseek_v3", {"kv_lora_rank": None}, "None for its kv lora rank"),
        ("deepseek_v3", {"qk_rope_head_dim": 63}, "qk_rope_head_dim is 63"),
        ("deepseek_v3", {"sliding_window": 64}, "sets sliding_window"),
        ("deepseek_v3", {"index_topk": 2048}, "sets index_topk"),
        ("deepseek_v3", {"hidden_act": "gelu"}, "'gelu' is not supported"),
        ("deepseek_v3", {"mlp_bias": True}, "sets mlp_bias"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "sets topk_method to 'group_limited_greedy'"),
        ("deepseek_v2", {"routed_scaling_factor": 16.0}, "sets routed_scaling_factor to 16.0"),
        ("deepseek_v32", {"q_lora_rank": None}, "for its q lora rank"),
        ("deepseek_v32", {"index_topk": 0}, "0 for its index topk"),
        ("deepseek_v32", {"index_head_dim": 32}, "index_head_dim is 32"),
        ("deepseek_v32", {"layer_types": ["linear_attention"] * 61}, "layer_types has 'linear_attention'"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 78}, "start with 'shared'"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "1 indexer_types for 78 layers"),
        ("glm_moe_dsa", {"mlp_layer_types": ["hash"] * 78}, "mlp_layer_types has 'hash'"),
        ("glm4_moe", {"head_dim": 128, "scoring_func": "softmax"}, "sets scoring_func"),
        ("minimax_m2", {"attn_type_list": [0] * 62}, "attn_type_list has 0"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "sets qk_norm_type to 'per_head'"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "sets shared_intermediate_size"),
        ("minimax_m2", {"use_routing_bias": False}, "sets use_routing_bias"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "of type 'kimi_linear'"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(model_type, changes, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        describe(model_type, **changes)


def test_deepseek_v3_scales_whole_scores_and_keeps_68_6_kib_a_token_on_every_rank():
    model = describe("deepseek_v3", "rope_interleave", "rope_parameters", rope_scaling=YARN)
    mixer = model.mixers[0]
    assert (model.rope.magnitude, mixer.pairs_neighbours) == (1, True)
    assert mixer.scale * 192**0.5 == pytest.approx(1.874, abs=1e-3)
    share = RankShare(ReferenceOps(META, torch.bfloat16), 5, 8, False)
    assert sum(sum(each.cache_spec(share).widths) for each in model.mixers.values()) * 2 == 70_272


def test_glm_5_2_has_21_indexers_and_its_head_dim_means_nothing():
    model = describe("glm_moe_dsa", "indexer_types", index_topk_freq=4, index_skip_topk_offset=3, head_dim=192)
    assert [layer for layer, mixer in model.mixers.items() if mixer.indexer] == [0, 1, *range(2, 78, 4)]
    assert all(mixer.is_sparse for mixer in model.mixers.values())
    assert model.rope.head_size == 64


def test_moe_layer_freq_leaves_layers_dense():
    model = describe("deepseek_v3", num_hidden_layers=7, moe_layer_freq=2)
    assert [index for index, layer in enumerate(model.layers) if not isinstance(layer.mlp, MlpShape)] == [4, 6]


@pytest.mark.parametrize("model_type", ["glm4_moe", "minimax_m2"])
def test_an_override_of_the_scaling_keeps_rope_partial(model_type):
    rope = {"rope_type": "default", "rope_theta": 7e5, "partial_rotary_factor": 0.25}
    model = describe(model_type, head_dim=128, rope_parameters=rope, rope_scaling={"type": "linear", "factor": 2})
    assert model.rope.frequencies == pytest.approx([7e5 ** (-pair / 16) / 2 for pair in range(16)])


def test_the_scheduler_reads_kimis_nested_config_with_no_remote_code(tmp_path):
    save_case(tmp_path, "kimi_k25", max_position_embeddings=64, eos_token_id=7)[1](tmp_path)
    edit_config(tmp_path, auto_map={"AutoConfig": "configuration_kimi_k25.KimiK25Config"}, dtype="bfloat16")
    model, tokenizer = load_model(ModelConfig(str(tmp_path)))
    assert (model.max_positions, model.eos_token_ids, model.checkpoint_dtype) == (128, {7, 256}, "bfloat16")
    assert not (model.image_settings or tokenizer.image_side)
    assert text_config(flat := text_config(json.loads(model.config_json))) == flat


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "gathers"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_8_ranks_of_a_published_model_read_every_tensor_and_mirror_its_latents_once(model_type, gathers):
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, first_k_dense_replace=1, n_routed_experts=16)
    with META:
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    shapes, model = {name: tuple(t.shape) for name, t in tensors.items()}, models.describe(config.to_json_string())
    for rank in range(8):
        decoder = Decoder(model, checkpoint := Shapes(shapes), Recorder(), rank, 8, 64, gathers=gathers)
        assert checkpoint.used == shapes.keys()
        plan = decoder.cache_plan
        assert plan.page_bytes - BLOCK_SIZE * 8 == plan.block_bytes == BLOCK_SIZE * 2 * (576 + 128) * 2
