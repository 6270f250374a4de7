"""Builds every rank of published hybrid models from their dimensions, with tensors that have shapes and no values."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from tests.shard.models.test_published import META, Recorder, Shapes

pytestmark = pytest.mark.slow
EXPERTS = 24
"""Every expert is split alike, so fewer than the published 128 to 512 will do."""


def qwen(hidden_size, heads, kv_heads, value_heads, **mlp):
    text = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **mlp}
    text |= {"linear_num_value_heads": value_heads, "num_hidden_layers": 2, "full_attention_interval": 2}
    return {"model_type": "qwen3_5_moe" if "num_experts" in mlp else "qwen3_5", "text_config": text}


def qwen_experts(width):
    return {"num_experts": EXPERTS, "moe_intermediate_size": width, "shared_expert_intermediate_size": width}


def nemotron(hidden_size, heads, kv_heads, mamba_heads, width, pattern="M*E", **settings):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"mamba_num_heads": mamba_heads, "intermediate_size": width, "moe_intermediate_size": width}
    sizes |= {"moe_shared_expert_intermediate_size": 2 * width, "n_routed_experts": EXPERTS}
    return {"model_type": "nemotron_h", "hybrid_override_pattern": pattern, **sizes, **settings}


PUBLISHED = {
    "Qwen3.5-27B": qwen(5120, 24, 4, 48, intermediate_size=17408),
    "Qwen3.5-35B-A3B": qwen(2048, 16, 2, 32, **qwen_experts(512)),
    "Qwen3.5-122B-A10B": qwen(3072, 32, 2, 64, **qwen_experts(1024)),
    "Qwen3.5-397B-A17B": qwen(4096, 32, 2, 64, **qwen_experts(1024)),
    "Nemotron-H-56B": nemotron(8192, 64, 8, 256, 32768, "M*-", ssm_state_size=256),
    "Nemotron-3-Nano": nemotron(2688, 32, 2, 64, 1856, num_experts_per_tok=6),
    "Nemotron-3-Super": nemotron(4096, 32, 2, 128, 2688, num_experts_per_tok=22, moe_latent_size=1024),
    "Nemotron-3-Ultra": nemotron(8192, 64, 2, 256, 5120, num_experts_per_tok=22, moe_latent_size=2048),
}
"""What is not given is transformers' default."""


def check_ranks(config, gathers):
    """`config` is a whole config.json."""
    with META:
        code = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
        tensors = code.from_config(AutoConfig.for_model(**json.loads(json.dumps(config)))).state_dict()
    model = models.describe(json.dumps(config))
    left_out = ("model.visual.", "lm_head.") if model.tied_embeddings else "model.visual."
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if not name.startswith(left_out)}
    # The others stay float32, and are not packed.
    packed = (shape for name, shape in shapes.items() if "conv1d" not in name and "mixer.gate" not in name)
    total = sum(torch.Size(shape).numel() for shape in packed if len(shape) > 1)
    for size in (2, 4, 8):
        held, states = [], []
        for rank in range(size):
            checkpoint, ops = Shapes(shapes), Recorder()
            states.append(Decoder(model, checkpoint, ops, rank, size, 64, gathers=gathers).state_specs)
            assert checkpoint.used == shapes.keys()
            held.append(sum(rows * columns for rows, columns in ops.shapes))
        # Ranks repeat KV heads, routers and the projections of latent experts.
        assert total <= sum(held) < 1.15 * total
        assert max(held) < 1.05 * sum(held) / size
        for specs in zip(*(by_layer.values() for by_layer in states), strict=True):
            assert [head for spec in specs for head in spec.held_heads] == list(range(specs[0].heads))
            channels = [channel for spec in specs for run in spec.held_channels for channel in run]
            assert sorted(channels) == list(range(specs[0].channels))


@pytest.mark.parametrize(("name", "gathers"), [(name, bool(index % 2)) for index, name in enumerate(PUBLISHED)])
def test_ranks_hold_every_weight_and_every_state_between_them_in_even_shares(name, gathers):
    check_ranks(AutoConfig.for_model(**PUBLISHED[name]).to_dict(), gathers)
