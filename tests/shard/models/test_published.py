"""Builds every rank of large published models from their dimensions, with tensors that have shapes and no values."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from phalanx.kernels.ops import Weight
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization import packed
from phalanx.shard.weights.quantization.scheme import read_scheme

META = torch.device("meta")
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
PUBLISHED = {
    "Llama-2-70B": ("llama", (8192, 28672, 64, 8, 32000), {}),
    "Llama-2-13B-chat-AWQ": ("llama", (5120, 13824, 40, 40, 32000), {"quantization_config": AWQ}),
    "Qwen2.5-32B": ("qwen2", (5120, 27648, 40, 8, 152064), {"sliding_window": 131072, "max_window_layers": 64}),
    "Qwen2.5-7B-Instruct-AWQ": ("qwen2", (3584, 18944, 28, 4, 152064), {"quantization_config": AWQ}),
    "Phi-3-medium": ("phi3", (5120, 17920, 40, 10, 32064), {"sliding_window": 2047}),
    "internlm2-chat-7b": (
        "internlm2",
        (4096, 14336, 32, 8, 92544),
        {"bias": False, "max_position_embeddings": 32768, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ),
}
INTERNLM2 = {
    "model.tok_embeddings.weight": (92544, 4096),
    "model.layers.0.attention_norm.weight": (4096,),
    "model.layers.0.attention.wqkv.weight": (6144, 4096),
    "model.layers.0.attention.wo.weight": (4096, 4096),
    "model.layers.0.ffn_norm.weight": (4096,),
    "model.layers.0.feed_forward.w1.weight": (14336, 4096),
    "model.layers.0.feed_forward.w2.weight": (4096, 14336),
    "model.layers.0.feed_forward.w3.weight": (14336, 4096),
    "model.norm.weight": (4096,),
    "output.weight": (92544, 4096),
}


def stored_shapes(config):
    if config["model_type"] == "internlm2":
        return INTERNLM2
    with META:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in [name for name in shapes if name.endswith("proj.weight") and "quantization_config" in config]:
        rows, columns = shapes.pop(name)
        parts = {
            "qweight": (columns, rows // 8),
            "qzeros": (columns // 128, rows // 8),
            "scales": (columns // 128, rows),
        }
        shapes |= {name.replace("weight", part): shape for part, shape in parts.items()}
    return shapes


class Shapes:
    """A checkpoint."""

    is_dummy, unused = False, ""
    gather = Checkpoint.gather

    def __init__(self, shapes):
        self.shapes, self.used = shapes, set()

    def has(self, name):
        return name in self.shapes

    def layout(self, name):
        return torch.empty(self.shapes[name], device=META)

    def read(self, name, shape, *ranges, dtypes=()):
        assert shape == self.shapes[name]
        assert all(0 <= part.start < part.stop <= size for part, size in zip(ranges, shape, strict=False))
        self.used.add(name)
        dtype = torch.int32 if torch.int32 in dtypes else torch.float16
        return torch.empty(*map(len, ranges), *shape[len(ranges) :], dtype=dtype, device=META)


class Recorder(ReferenceOps):
    def __init__(self):
        super().__init__(META, torch.float16)
        self.shapes = []

    def pack(self, matrix, bias=None):
        self.shapes.append(tuple(matrix.shape))
        return Weight(matrix, bias, *matrix.shape)

    def pack_quantized(self, matrix, bias=None):
        assert (matrix.group_size, matrix.sources) == (128, None), "a group was cut"
        return self.pack(matrix.codes, bias)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_plan_is_valid_at_2_4_and_8_shards(name, monkeypatch):
    # The meta device cannot shift by a tensor that has values.
    monkeypatch.setattr(
        packed, "_unpack", lambda words, wanted, scheme: words.new_empty(len(words), len(wanted)).byte()
    )
    model_type, sizes, settings = PUBLISHED[name]
    # Every layer is split alike.
    config = {"model_type": model_type, "num_hidden_layers": 1, **dict(zip(SIZES, sizes, strict=True)), **settings}
    width, neurons, heads, kv_heads, vocabulary = sizes
    model, shapes = models.describe(json.dumps(config)), stored_shapes(config)
    for size in (2, 4, 8):
        held, values = Counter(), []
        for rank in range(size):
            checkpoint, ops = Shapes(shapes), Recorder()
            decoder = Decoder(model, checkpoint, ops, rank, size, 64, read_scheme(config, ""))
            assert checkpoint.used == shapes.keys()
            embedding, output, qkv, attention_out, up, down = ops.shapes
            kv = len(decoder.cache_plan.shapes[0].held_heads) * 128
            assert embedding == output
            assert qkv == (attention_out[1] + 2 * kv, width)
            assert attention_out[1] % kv == 0
            assert up == (2 * down[1], width)
            held.update(vocabulary=embedding[0], heads=attention_out[1] // 128, kv_heads=kv // 128, neurons=down[1])
            values.append(sum(rows * columns for rows, columns in (qkv, attention_out, up, down)))
        assert held == {"vocabulary": vocabulary, "heads": heads, "kv_heads": max(kv_heads, size), "neurons": neurons}
        assert max(values) < 1.15 * sum(values) / size


GEMMA3_27B = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
LARGE = {
    "Mixtral-8x7B": {"model_type": "mixtral"},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "Gemma-3-27B": {"model_type": "gemma3_text", "head_dim": 128, "query_pre_attn_scalar": 168, **GEMMA3_27B},
}
"""What is not given is transformers' default, which for the first three is that very model's."""


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("gathers", [False, True])
def test_ranks_hold_every_weight_of_a_large_model_between_them_in_even_shares(name, gathers):
    config = AutoConfig.for_model(**LARGE[name], num_hidden_layers=1).to_dict()
    model, shapes = models.describe(json.dumps(config)), stored_shapes(LARGE[name] | {"num_hidden_layers": 1})
    if model.tied_embeddings:
        del shapes["lm_head.weight"]
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1 and not name.endswith("bias")}
    total = sum(torch.Size(shape).numel() for shape in matrices.values())
    for size in (2, 4, 8):
        held = []
        for rank in range(size):
            checkpoint, ops = Shapes(shapes), Recorder()
            Decoder(model, checkpoint, ops, rank, size, 64, gathers=gathers)
            assert rank or checkpoint.used == shapes.keys()
            held.append(sum(rows * columns for rows, columns in ops.shapes))
        assert total <= sum(held) < 1.01 * total
        assert max(held) < 1.05 * total / size
