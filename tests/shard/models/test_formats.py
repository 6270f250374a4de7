"""FP8, compressed-tensors and MXFP4 checkpoints, written or read back by the code that defines them."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from phalanx.errors import ConfigError
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.test_logits import check
from tests.shard.models.test_shard_counts import check as check_bits

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


def rewrite(folder, change, **config):
    """`change` turns the tensors into those of the quantised checkpoint, and into their dense values.

    Returns transformers' model of the second.
    """
    packed, dense = change(load_file(path := folder / "model.safetensors"))
    save_file({name: value.contiguous() for name, value in dense.items()}, path, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    path.unlink()
    save_file({name: value.contiguous() for name, value in packed.items()}, path)
    edit_config(folder, quantization_config=config)
    return model


def check_all(model, folder):
    check(model, folder, (1, 2, 3))
    check_bits(folder, (3,))


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel", "activations": True},
        {"num_bits": 8, "type": "float", "strategy": "tensor", "activations": True},
        {"num_bits": 8, "type": "float", "strategy": "channel", "activations": True},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 64], "activations": True},
    ],
    ids=lambda weights: "-".join(map(str, weights.values())),
)
def test_compressed_tensors(tmp_path, weights):
    compressed = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, _ = save_case(tmp_path, "qwen3", intermediate_size=192, **SIZES)
    group = {"targets": ["Linear"], "weights": {key: value for key, value in weights.items() if key != "activations"}}
    if "activations" in weights:
        group["input_activations"] = {"type": weights.get("type", "int"), "strategy": "token", "dynamic": True}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, groups = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.data.unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            # Published scales have 16 bits.
            module.weight_scale.data = scales.bfloat16().float().view_as(module.weight_scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    compressor = compressed.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: value.contiguous() for name, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] != "dense"
    check_all(model, tmp_path)


@pytest.mark.parametrize(("block", "stacked"), [([32, 32], False), ([64, 64], True), (None, False)])
def test_transformers_fp8_with_experts(tmp_path, block, stacked):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, _ = save_case(tmp_path, "qwen3_moe", intermediate_size=192, moe_intermediate_size=64, **SIZES)
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    settings = SimpleNamespace(weight_block_size=block, scale_fmt="float")
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def change(tensors):
        packed, dense = dict(tensors), dict(tensors)
        for name in (name for name in tensors if name.removesuffix(".weight").endswith("proj")):
            packed |= (parts := quantizer._quantize_one(name, tensors[name]))
            codes, scales = parts.pop(name), parts.popitem()[1]
            for dimension in (-2, -1):
                scales = scales.repeat_interleave(codes.shape[dimension] // scales.shape[dimension], dimension)
            dense[name] = codes.float() * scales
        return packed, dense

    check_all(rewrite(tmp_path, change, quant_method="fp8", weight_block_size=block), tmp_path)


def test_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    save_case(tmp_path, "gpt_oss", intermediate_size=96)

    def change(tensors):
        packed, dense = dict(tensors), dict(tensors)
        for name in (name for name in tensors if name.endswith("_proj")):
            count, columns, rows = packed.pop(name).shape
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return packed, dense

    check_all(rewrite(tmp_path, change, quant_method="mxfp4"), tmp_path)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"format": "mxfp8-quantized"}, "format 'mxfp8-quantized'"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "float", "group_size": 8}}}}, "groups of 8"),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "int3 weights"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_kinds_of_compressed_tensors_are_refused_by_name(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read_scheme({"quantization_config": {"quant_method": "compressed-tensors", **settings}}, "")
