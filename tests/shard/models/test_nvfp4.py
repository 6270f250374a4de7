"""Whole models in NVFP4 and in FP8 with tensor-wide scales, against their dequantised selves."""

import functools
import re

import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from tests.packing import to_fp8, to_nvfp4, weight_bytes
from tests.shard.models.cases import save_case
from tests.shard.models.test_formats import SIZES, rewrite
from tests.shard.models.test_logits import check
from tests.shard.models.test_shard_counts import check as check_bits

MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}}}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "config_groups": {
        "a": {"format": "nvfp4-pack-quantized", "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
        "b": {"format": "float-quantized", "weights": {"type": "float", "num_bits": 8}},
    },
}
EXPERTS = {"intermediate_size": 112, "moe_intermediate_size": 80}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def quantise(folder, settings, nvfp4, fp8="$^"):
    """`nvfp4` and `fp8` are patterns of matrices' names. Returns the dequantised model, and the packed tensors."""
    divides, packed = settings is COMPRESSED, {}

    def change(tensors):
        dense = dict(tensors)
        for name, values in tensors.items():
            module = name.removesuffix("weight")
            if values.dim() != 2 or not re.search(f"{nvfp4}|{fp8}", name):
                packed[name] = values
                continue
            parts, dense[name] = to_fp8(values) if re.search(fp8, name) else to_nvfp4(values, divides)
            parts["input_global_scale" if divides else "input_scale"] = torch.tensor(0.02)
            parts |= {f"{letter}_scale": torch.tensor(0.03) for letter in "kv" if f".{letter}_proj" in name}
            packed.update({module + key: part for key, part in parts.items()})
        return packed, dense

    return rewrite(folder, change, **settings), packed


@pytest.mark.parametrize(
    ("case", "widths", "settings", "nvfp4", "fp8"),
    [
        ("qwen3_moe", EXPERTS | SIZES, MIXED, "mlp|lm_head", "self_attn"),
        slow("qwen3", {"intermediate_size": 208} | SIZES, COMPRESSED, "proj", "down_proj"),
        # The embedding is quantised, and so are some neighbours in another way than each other.
        slow("qwen3_moe", EXPERTS | SIZES, MIXED, "proj|embed", r"k_proj|experts\.1\."),
        slow("qwen3_5", {"intermediate_size": 208}, MIXED, r"mlp|lm_head|\.0\..*_z\.", "self_attn|_qkv|out_proj"),
        slow("nemotron_h", EXPERTS | {"moe_shared_expert_intermediate_size": 96}, MIXED, "_proj", "(in|out)_proj"),
        slow("deepseek_v3", EXPERTS, {"quant_algo": "NVFP4"}, "mlp.*proj|o_proj", "q_[ab]_proj|kv_[ab]_proj"),
    ],
    ids=["modelopt", "compressed-tensors", "unlike-neighbours", "qwen3_5", "nemotron_h", "deepseek_v3"],
)
def test_a_model_matches_its_dequantised_self_at_any_shard_count(tmp_path, case, widths, settings, nvfp4, fp8):
    save_case(tmp_path, case, **widths)
    model, _ = quantise(tmp_path, settings, nvfp4, fp8)
    check(model, tmp_path, (1, 3))
    check_bits(tmp_path, (3,))


def test_the_reference_kernels_and_ranks_that_repeat_a_head(tmp_path):
    save_case(tmp_path, "qwen3", intermediate_size=208, **SIZES)
    model, _ = quantise(tmp_path, MIXED, "proj", r"\.0\..*o_proj")
    new_ops = functools.partial(ReferenceOps, torch.device("cpu"), torch.float32)
    check(model, tmp_path, (5,), new_ops=new_ops, transport=pb.TRANSPORT_GLOO)


@pytest.mark.parametrize(("nvfp4", "fp8"), [("proj|lm_head", "$^"), ("$^", "proj|lm_head")], ids=["nvfp4", "fp8"])
def test_a_cpu_shard_holds_the_matrices_at_their_size_on_disk(tmp_path, nvfp4, fp8):
    save_case(tmp_path, "qwen3", intermediate_size=256, vocab_size=320, tie_word_embeddings=False, **SIZES)
    _, packed = quantise(tmp_path, MIXED, nvfp4, fp8)
    table = packed.pop("model.embed_tokens.weight").bfloat16()
    on_disk = sum(part.nbytes for part in packed.values() if part.dim() == 2)
    rows = sum(len(part) for name, part in packed.items() if part.dim() == 2 and name.endswith(".weight"))
    assert on_disk <= weight_bytes(tmp_path) - table.nbytes <= on_disk + 4 * rows
