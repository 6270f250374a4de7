"""Latent attention reorders rows and splits heads of matrices whose scales cover blocks of rows."""

from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.packing import save_packed
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import as_kimi_k25
from tests.shard.models.test_formats import rewrite
from tests.shard.models.test_logits import check
from tests.shard.models.test_shard_counts import check as check_bits

pytestmark = pytest.mark.slow
BLOCK = 32
SIZES = {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32, "moe_intermediate_size": 96, "intermediate_size": 192}


def in_fp8_blocks(tensors):
    """kv_a_proj_with_mqa's last block is short, as in DeepSeek's files. transformers' quantiser needs it padded."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = SimpleNamespace(weight_block_size=[BLOCK, BLOCK], scale_fmt="float")
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    packed, dense = dict(tensors), dict(tensors)
    for name, matrix in tensors.items():
        if ".layers." in name and matrix.dim() == 2 and not name.endswith(("gate.weight", "weights_proj.weight")):
            parts = quantizer._quantize_one(name, functional.pad(matrix, (0, 0, 0, -len(matrix) % BLOCK)))
            codes, scales = parts[name][: len(matrix)], parts[f"{name}_scale_inv"]
            packed |= {name: codes, f"{name}_scale_inv": scales}
            dense[name] = codes.float() * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(matrix)]
    return packed, dense


@pytest.mark.parametrize("case", ["deepseek_v32", "glm_moe_dsa"])
def test_block_fp8_matches_its_dequantised_self_and_keeps_its_bits(tmp_path, case):
    save_case(tmp_path, case, **SIZES)
    model = rewrite(tmp_path, in_fp8_blocks, quant_method="fp8", fmt="e4m3", weight_block_size=[BLOCK, BLOCK])
    check(model, tmp_path, (2,))
    check_bits(tmp_path, (3,))


def test_a_packed_kimi_whose_quantization_config_is_in_its_text_config(tmp_path):
    save_case(source := tmp_path / "dense", "kimi_k25", **SIZES)
    dequantised = save_packed(source, tmp_path / "packed", "gptq", 32, left_dense=["mlp.gate."])
    save_file(load_file(source / "model.safetensors") | dequantised, source / "model.safetensors", {"format": "pt"})
    as_kimi_k25(tmp_path / "packed")
    check(AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager"), tmp_path / "packed", (2,))


def test_int8_keeps_its_bits_at_another_shard_count(tmp_path):
    save_case(tmp_path, "deepseek_v32", **SIZES)
    check_bits(tmp_path, (4,), quantization="int8")
