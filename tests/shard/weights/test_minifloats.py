"""minifloats.safetensors holds small random matrices, as their formats' own tools quantise and dequantise them.

`modelopt_*` are from nvidia-modelopt 0.49.0, on a CPU: `mtq.quantize` of one nn.Linear, then the exporter's
`_export_quantized_weight`. The recipes are FP8_DEFAULT_CFG, FP8_PER_CHANNEL_PER_TOKEN_CFG, NVFP4_DEFAULT_CFG,
W4A16_NVFP4_CFG, and FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG with blocks of 32. Each `dense` is from the `dequantize` of
FP8QTensor or NVFP4QTensor. `compressed_*` are from compressed-tensors 0.21.0, with its presets NVFP4 and MXFP4A16:
`calculate_qparams`, the format's `compress`, then `unpack_fp4_from_uint8` and `dequantize` in float32.
"""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError
from phalanx.formats.quantization_config import with_quantization
from phalanx.kernels.quantized import regroup, regroup_run
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.safe_linear import keep_codes
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices, as_tensor, fuse
from phalanx.shard.weights.partition import split
from phalanx.shard.weights.quantization import mixed
from phalanx.shard.weights.quantization.scheme import Scheme, read_scheme
from tests.packing import to_fp8, to_nvfp4
from tests.shard.weights.test_quantization import matrices

THEIRS = Path(__file__).with_name("minifloats.safetensors")
TENSORS = load_file(THEIRS)
NAMES = sorted({name.partition(".")[0] for name in TENSORS})
SCHEME = Scheme("scaled", 8, -1)
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
INT4 = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}}}


def whole(name, path=THEIRS):
    return matrices(path, SCHEME).read_as_stored(name, *TENSORS[f"{name}.dense"].shape)


def saved(tmp_path, tensors):
    save_file({name: value.contiguous() for name, value in tensors.items()}, path := tmp_path / "m.safetensors")
    return path


def held_bytes(matrix):
    kept = vars(keep_codes(matrix, None, torch.device("cpu"))).values()
    return sum(part.nbytes for part in kept if isinstance(part, torch.Tensor))


def assert_same(ours, theirs):
    """The tools multiply the two scales first, which can change the last bit."""
    torch.testing.assert_close(ours, theirs, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_any_part_is_what_the_formats_own_code_dequantises(name):
    rng, dense, reader = random.Random(0), TENSORS[f"{name}.dense"], matrices(THEIRS, SCHEME)

    def some(size):
        is_run = rng.random() < 0.7
        return range(*sorted(rng.sample(range(size + 1), 2))) if is_run else torch.tensor(rng.sample(range(size), 5))

    for rows, columns in [map(range, dense.shape), *(map(some, dense.shape) for _ in range(40))]:
        part = reader.read(name, dense.shape, rows, columns)
        assert_same(part.dense(), dense[as_tensor(rows)][:, as_tensor(columns)])


@pytest.mark.parametrize("name", [name for name in NAMES if "blocks" not in name])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_ranks_hold_what_is_on_disk_and_four_bytes_for_each_row(name, size):
    reader, (rows, columns) = matrices(THEIRS, SCHEME), TENSORS[f"{name}.dense"].shape
    shares = split(columns, size, reader.input_unit(name, columns))
    held = sum(held_bytes(reader.read(name, (rows, columns), range(rows), share)) for share in shares)
    of_groups = (value for key, value in TENSORS.items() if key.startswith(f"{name}.weight") and value.dim() == 2)
    assert held == sum(value.nbytes for value in of_groups) + 4 * rows * size * ("mxfp4" not in name)


def test_only_the_scales_of_activations_are_left_unread_and_they_pass():
    checkpoint = Checkpoint([THEIRS], lambda done, total: None)
    checkpoint.unused += r"|\.dense$"
    reader = Matrices(checkpoint, SCHEME, ReferenceOps(torch.device("cpu"), torch.float32))
    for name in NAMES:
        with pytest.raises(ConfigError, match=f"has {name}.weight"):
            checkpoint.refuse_unread()
        reader.read_as_stored(name, *TENSORS[f"{name}.dense"].shape)
    checkpoint.refuse_unread()


@pytest.mark.parametrize(
    ("names", "coding"),
    [
        (("modelopt_nvfp4", "compressed_nvfp4"), "NVFP4"),
        (("modelopt_fp8", "modelopt_fp8_rows"), "FP8"),
        (("modelopt_fp8", "modelopt_fp8_blocks"), "FP8"),
        (("modelopt_fp8", "compressed_mxfp4"), None),
    ],
)
def test_fusing_changes_no_value_and_warns_once_if_it_widens(monkeypatch, names, coding):
    mixed._warn_once.cache_clear()
    monkeypatch.setattr(mixed.log, "warning", (warnings := []).append)
    parts = list(map(whole, names))
    fused, muted = fuse(parts), fuse(parts, muted=True)
    assert getattr(mixed.coding_of(fused), "name", None) == coding
    assert torch.equal(fused.dense() if coding else fused, torch.cat([part.dense() for part in parts]))
    assert not (muted.dense() if coding else muted).any()
    assert ["as FP8 and MXFP4" in warning for warning in warnings] == ([] if coding else [True])


def test_a_bank_with_one_dense_expert_is_widened_with_a_warning(monkeypatch):
    mixed._warn_once.cache_clear()
    monkeypatch.setattr(mixed.log, "warning", (warnings := []).append)
    shares = [(whole("modelopt_nvfp4"), None), (TENSORS["modelopt_nvfp4.dense"], None)]
    first, second = matrices(THEIRS, SCHEME).pack_experts(2, lambda: shares).weights
    assert_same(first.data, second.data)
    assert ["experts" in warning and "NVFP4 and dense" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("quantise", [to_nvfp4, to_fp8])
@pytest.mark.parametrize("is_shared", [True, False])
def test_stacked_and_transposed_experts_with_one_scale_for_all_or_for_each(tmp_path, quantise, is_shared):
    parts, dense = quantise(torch.randn(3 * 8, 32, generator=torch.Generator().manual_seed(0)))
    factors = torch.ones(3) if is_shared else torch.tensor([1.0, 2, 4])
    stored = {}
    for key, part in parts.items():
        name = f"e.up_{key}".removesuffix("_weight")
        stored[name] = part.unflatten(0, (3, 8)).mT if part.dim() else part if is_shared else part * factors
    for expert in range(3):
        own = matrices(saved(tmp_path, stored), SCHEME).of_expert(expert, 3, transposed=True)
        assert own.stored_shape("e.up") == (8, 32)
        part = own.read("e.up", (8, 32), range(2, 7), range(16, 32))
        assert_same(part.dense(), dense.view(3, 8, 32)[expert, 2:7, 16:] * factors[expert])


@pytest.mark.parametrize("is_modelopt", [False, True])
def test_fp8_blocks_may_end_short(tmp_path, is_modelopt):
    """As DeepSeek's 576 rows do. Both lengths here also divide evenly among their scales, and that would be wrong."""
    codes = torch.randn(192, 320, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)[:, :288]
    scales = torch.arange(1.0, 7).view(2, 3)
    dense = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :288]
    settings = {"quant_algo": "FP8_PB_WO"} if is_modelopt else {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stored = {"m.weight_scale": scales.view(2, 1, 3, 1)} if is_modelopt else {"m.weight_scale_inv": scales}
    reader = matrices(saved(tmp_path, stored | {"m.weight": codes}), read_scheme({"quantization_config": settings}, ""))
    assert torch.equal(reader.read("m", (192, 288), range(90, 192), range(64, 288)).dense(), dense[90:, 64:])
    assert held_bytes(reader.read("m", (192, 288), range(192), range(256))) == 192 * (256 + 2 * 4)


def test_kimis_int4_takes_no_padding_at_8_shards(tmp_path):
    """Its settings are inside text_config, and its scales are bfloat16."""
    words = torch.randint(-(2**31), 2**31, (8, 256), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    scales = torch.logspace(-4, 0, 8 * 64).view(8, 64).bfloat16()
    codes = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    dense = (codes - 8) * scales.float().repeat_interleave(32, 1)
    path = saved(tmp_path, {"m.weight_packed": words, "m.weight_scale": scales})
    reader = matrices(path, read_scheme({"text_config": {"quantization_config": INT4}}, ""))
    for share in split(2048, 8, reader.input_unit("m", 2048)):
        part = reader.read("m", (8, 2048), range(8), share)
        assert (part.bits, part.codes.shape, part.group_size, part.sources) == (4, (8, 256), 32, None)
        assert torch.equal(part.dense(), dense[:, share.start : share.stop])


def test_a_run_of_columns_is_grouped_as_any_other_columns_are():
    rng, scales = random.Random(0), torch.rand(2, 16, generator=torch.Generator().manual_seed(0))
    for _ in range(200):
        width, run = rng.choice([32, 64, 96, 128, 512]), range(*sorted(rng.sample(range(0, 513, 16), 2)))
        parts = torch.ones(2, len(run), dtype=torch.uint8), torch.zeros(2, 16, dtype=torch.uint8), scales
        quick, usual = regroup_run(*parts, run, width, 8), regroup(*parts, as_tensor(run) // width, 8)
        assert mixed.coding_of(quick) == mixed.coding_of(usual)
        assert torch.equal(quick.scales, usual.scales)


@pytest.mark.parametrize(
    ("name", "part", "value", "complaint"),
    [
        ("modelopt_nvfp4", "pre_quant_scale", torch.ones(112), "pre_quant_scale"),
        ("modelopt_nvfp4", "weight_scale_2", None, "lacks modelopt_nvfp4.weight_scale_2"),
        ("modelopt_nvfp4", "weight_scale_2", torch.tensor(torch.nan), "weight_scale_2 is nan"),
        ("modelopt_nvfp4", "weight_scale_2", torch.ones(2), "has 2 values"),
        ("modelopt_nvfp4", "weight_scale", torch.ones(8, 7), "weight_scale is stored as torch.float32"),
        ("compressed_nvfp4", "weight_global_scale", torch.zeros(1), "weight_global_scale is 0"),
        ("compressed_nvfp4", "weight_zero_point", torch.ones(8, 7), "weight_zero_point"),
        ("modelopt_fp8", "weight_scale", torch.ones(8, 3, dtype=torch.uint8), "stored as torch.uint8"),
        ("modelopt_fp8", "weight_scale", torch.ones(2, 2, 2), r"shape \[2, 2, 2\]"),
    ],
)
def test_tensors_that_would_give_wrong_values_are_refused_by_name(tmp_path, name, part, value, complaint):
    tensors = {key: own for key, own in (TENSORS | {f"{name}.{part}": value}).items() if own is not None}
    with pytest.raises(ConfigError, match=complaint):
        whole(name, saved(tmp_path, tensors))


@pytest.mark.parametrize(
    ("config", "has_file"),
    [
        ({}, True),
        ({"quantization_config": NVFP4}, False),
        ({"quantization_config": {"quantization": NVFP4}}, False),
        ({"quantization_config": {"quant_method": "modelopt"}}, True),
        ({"quantization_config": NVFP4 | {"quant_method": "modelopt_fp4"}}, False),
        ({"text_config": {"quantization_config": NVFP4}}, False),
        ({"quantization_config": NVFP4, "text_config": {"quantization_config": INT4}}, True),
    ],
)
def test_modelopts_settings_are_found_wherever_they_are(tmp_path, config, has_file):
    if has_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}))
    found = with_quantization(config, str(tmp_path), None)
    assert found["quantization_config"] == NVFP4 | {"quant_method": "modelopt"}
    assert {read_scheme(found, name) for name in ("", "modelopt", "modelopt_fp4")} == {Scheme("scaled", 4, -1)}


@pytest.mark.parametrize("config", [{}, {"quantization_config": None}, {"quantization_config": INT4}])
def test_other_configs_stay_as_they_are_and_so_keep_their_weights_id(tmp_path, config):
    assert with_quantization(config, str(tmp_path), None) == config


def mixture(**layers):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "requested", "cause"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "", "quant_algo NVFP4_AWQ"),
        (NVFP4 | {"pre_quant_scale": True}, "", "pre_quant_scale"),
        (NVFP4 | {"group_size": 32}, "", "group_size 32"),
        (mixture(a=NVFP4, b={"quant_algo": "W4A8_AWQ"}), "", "W4A8_AWQ for b"),
        (mixture(a="NVFP4"), "", "quantized_layers"),
        ({"quantization": "NVFP4"}, "", "must be an object"),
        ({"quant_algo": "FP8"}, "modelopt_fp4", "the checkpoint is modelopt;"),
        (NVFP4, "modelopt_mixed", "the checkpoint is modelopt_fp4"),
        (mixture(a=NVFP4), "awq", "the checkpoint is modelopt_mixed"),
        (INT4, "modelopt", "the checkpoint is compressed-tensors"),
    ],
)
def test_other_settings_are_refused_by_name(settings, requested, cause):
    with pytest.raises(ConfigError, match=cause):
        read_scheme({"quantization_config": settings}, requested)
