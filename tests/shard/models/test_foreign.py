"""Models that run through transformers' code."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.shard import models
from tests.models import save_tiny
from tests.shard.models.cases import EXPERTS, GEMMA, WINDOW, save_case
from tests.shard.models.ranks import Ranks
from tests.shard.models.test_logits import check

SAME_HEADS = {"num_key_value_heads": 6}
ARCHITECTURES = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "ernie4_5": {"head_dim": 16},
    "exaone4": {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma": {"head_dim": GEMMA["head_dim"]},
    "glm4": {"head_dim": 16},
    "gpt_neox": SAME_HEADS,
    "olmo": {},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44},
    "opt": {**SAME_HEADS, "ffn_dim": 100, "word_embed_proj_dim": 96, "init_std": 0.15, "max_position_embeddings": 128},
    "phi": {},
    "phimoe": {**EXPERTS, "num_experts_per_tok": 2},
    "helium": {"head_dim": 16},
    "starcoder2": WINDOW,
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logprobs_match_transformers_at_1_and_2_shards(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type, num_hidden_layers=2, pad_token_id=None, **ARCHITECTURES[model_type])
    check(model, tmp_path, (1, 2), model_impl="auto")


def test_an_fp8_cache_takes_the_checkpoints_scales_as_our_own_code_does(tmp_path):
    def scores(model_impl):
        new_ops = functools.partial(CpuOps, torch.float32, 1, fp8_cache=True)
        with Ranks(tmp_path, 1, new_ops=new_ops, model_impl=model_impl) as ranks:
            ((sequence, _),) = ranks.generate([list(range(40))], 1, prompt_logprobs=0)
        return torch.tensor([entry.logprob for entry in sequence.scores])

    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    unscaled, path = scores("transformers"), tmp_path / "model.safetensors"
    # So small that some numbers saturate.
    scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(s) for x, s in (("k", 3e-3), ("v", 2e-3))}
    save_file(load_file(path) | scales, path)
    ours = scores("phalanx")
    assert (scores("transformers") - ours).abs().mean() < 1e-3 < 1e-2 < (unscaled - ours).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mistral", "gemma2", "mixtral"])
def test_a_family_of_ours_can_be_sent_there_too_even_with_more_shards_than_heads(tmp_path, case):
    check(save_case(tmp_path, case)[0], tmp_path, (7,), model_impl="transformers")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (
            {"model_type": "mamba"},
            "layers, and through transformers Phalanx runs only full and sliding-window attention",
        ),
        ({"model_type": "olmo_hybrid"}, "it has linear_attention layers"),
        ({"model_type": "llava"}, "its language model is one part of a larger model"),
        ({"model_type": "bert"}, "it is an encoder"),
        ({"model_type": "t5"}, "it is an encoder, or has one"),
        ({"model_type": "longcat_flash"}, "sets kv_lora_rank"),
        ({"model_type": "bloom"}, "cannot take another implementation of attention"),
        ({"model_type": "phi", "architectures": ["PhiForSequenceClassification"]}, "only PhiForCausalLM generates"),
        (
            {"model_type": "phi", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            "depends on a sequence's length",
        ),
        ({"model_type": "unheard_of"}, "nor has transformers"),
    ],
)
def test_what_cannot_work_is_refused_by_name_from_its_config_alone(config, reason):
    with pytest.raises(ConfigError, match=f"{config['model_type']}' is not supported: .*{reason}"):
        models.describe(json.dumps(config), "auto")


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "qwen3_5", "qwen3_vl", "nemotron_h", "granitemoehybrid", "lfm2", "deepseek_v3"]
)
def test_a_family_that_only_our_code_runs_is_refused_with_that_advice(model_type):
    config = {"model_type": model_type} | ({"full_attn_idxs": [1]} if model_type == "lfm2" else {})
    with pytest.raises(ConfigError, match=f"{model_type}' cannot run through transformers: it.*Drop --model-impl"):
        models.describe(json.dumps(config), "transformers")


def test_the_flag_can_rule_transformers_out():
    with pytest.raises(ConfigError, match="'phi' is not supported; Phalanx runs: deepseek_v2"):
        models.describe('{"model_type": "phi"}', "phalanx")
