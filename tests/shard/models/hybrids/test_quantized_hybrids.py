"""Each recurrent mixer from quantised checkpoints, which leave its small matrices dense."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.quantized import QuantizedWeight
from phalanx.shard.weights.quantization.rounding import quantize
from tests.packing import save_packed
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.hybrids.test_hybrids import bodies, save_nested
from tests.shard.models.test_formats import rewrite
from tests.shard.models.test_logits import check, round_output
from tests.shard.models.test_shard_counts import check as check_bits
from tests.shard.stand_ins import new_runner

pytestmark = pytest.mark.slow
LEFT_DENSE = ("in_proj_a.", "in_proj_b.", "in_proj_ba.", ".gate.", "shared_expert_gate", "router")
WIDTHS = {
    "qwen3_5": {"intermediate_size": 128},
    "qwen3_next": {"intermediate_size": 128, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "nemotron_h": {"intermediate_size": 128, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96},
    "lfm2": {},
}


def check_all(model, folder, **options):
    check(model, folder, (1, 5), **options)
    check_bits(folder, (3,), **options)
    decoder = new_runner(folder, CpuOps(torch.float32, 1), **options).decoder
    first = next(body for body in bodies(decoder) if hasattr(body, "inputs"))
    widest = first.inputs[0] if isinstance(first.inputs, list) else first.inputs
    assert isinstance(widest, QuantizedWeight), "a dense neighbour made the mixer's large matrix dense"


@pytest.mark.parametrize(
    ("case", "format", "options"),
    [
        ("qwen3_5", "awq", {}),
        ("qwen3_next", "gptq", {"shuffled": True}),
        # Its router is packed too.
        ("nemotron_h", "gptq_v2", {"shuffled": True, "bits": 8, "left_dense": ()}),
        ("nemotron_h", "awq", {}),
        ("lfm2", "gptq", {}),
    ],
)
def test_awq_and_gptq(tmp_path, case, format, options):
    save_case(source := tmp_path / "dense", case, **WIDTHS[case])
    dequantised = save_packed(source, tmp_path / "packed", format, 32, **{"left_dense": LEFT_DENSE} | options)
    save_file(dequantised, source / "model.safetensors", {"format": "pt"})
    check_all(AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager"), tmp_path / "packed")


def in_blocks(values, block, dtype):
    """Codes, a scale for each block of the last two dimensions, and the values that they stand for."""
    counts = [-(-size // step) for size, step in zip(values.shape[-2:], block, strict=True)]
    # Unequal scales show if one is taken from the wrong block.
    scales = torch.randint(4, 9, (*values.shape[:-2], *counts), generator=torch.Generator().manual_seed(0)) / 512
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., : values.shape[-2], : values.shape[-1]]
    codes = (values / spread).round().clamp(-127, 127).to(dtype)
    return codes, scales, codes.float() * spread


FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
INT8_ROWS = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"all": {"weights": {"num_bits": 8, "strategy": "channel"}}},
}


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("settings", [FP8, INT8_ROWS], ids=["fp8", "compressed-tensors"])
def test_fp8_and_compressed_tensors(tmp_path, case, settings):
    save_case(tmp_path, case, **WIDTHS[case])
    block, dtype, suffix = ((32, 32), torch.float8_e4m3fn, "_inv") if settings is FP8 else ((1, 999), torch.int8, "")

    def change(tensors):
        packed, dense = dict(tensors), dict(tensors)
        for name, values in tensors.items():
            if ".layers." in name and values.dim() == 2 and not any(part in name for part in LEFT_DENSE):
                packed[name], packed[f"{name}_scale{suffix}"], dense[name] = in_blocks(values, block, dtype)
        return packed, dense

    check_all(rewrite(tmp_path, change, **settings), tmp_path)


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h-plain-experts", "lfm2"])
def test_int8(tmp_path, case):
    model, _ = save_case(tmp_path, case)
    for name, values in model.state_dict().items():
        if ".layers." in name and "conv1d" not in name and ".conv.conv." not in name and ".gate." not in name:
            for matrix in values.view(-1, *values.shape[-2:]) if values.dim() > 1 else ():
                matrix.copy_(quantize(matrix, 8).dense())
    round_output(model)
    check_all(model, tmp_path, quantization="int8")


def test_fp8_experts_that_are_stacked_and_transposed(tmp_path):
    model = save_nested(tmp_path, "qwen3_vl_moe", moe_intermediate_size=64)
    tensors = {name: values.clone() for name, values in load_file(tmp_path / "model.safetensors").items()}
    for name, values in model.state_dict().items():
        if ".experts." in name:
            codes, tensors[f"{name}_scale_inv"], dense = in_blocks(values.mT, (32, 32), torch.float8_e4m3fn)
            tensors[name] = codes.contiguous()
            values.copy_(dense.mT)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=FP8)
    check(model, tmp_path, (1, 3))
