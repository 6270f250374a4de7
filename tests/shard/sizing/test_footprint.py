"""A slice's size from its config, against a real load of the same slice."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.kernels.cpu.compact import COMPACT_SETS
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.models.load_mlp import MlpReader
from phalanx.shard.sizing.counting import held_bytes
from phalanx.shard.sizing.footprint import Sizer
from tests import packing
from tests.models import save_tiny
from tests.shard.models import cases
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.gemma4 import variants
from tests.shard.stand_ins import new_runner
from tests.vision import models as vision

SLOW = pytest.mark.slow
ALL_CASES = cases.CASES | cases.LATENT | cases.SIGMOID_ROUTED | cases.HYBRIDS
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}


def gpu_ops():
    """CudaOps' own packing, with the host standing in for the device."""
    pytest.importorskip("triton")
    from phalanx.kernels.cuda.ops import CudaOps
    from phalanx.kernels.cuda.products.quantized_linear import QuantizedLinear

    ops = CudaOps.__new__(CudaOps)
    TunedOps.__init__(ops, torch.device("cpu"), torch.bfloat16, torch.bfloat16, ())
    ops._context, ops._quantized = SimpleNamespace(activate=lambda: None), QuantizedLinear(ops.dtype, 90, 132, False)
    ops._quantized.compile = lambda weight: {}
    ops._minifloats = lambda like: ops._quantized
    return ops


def check(folder, size, back_end="cpu", ranks=None, **fields):
    """Returns rank 0's footprint. A plan leaves out only the table of the experts' addresses."""
    new_ops = {"cpu": lambda: CpuOps(torch.bfloat16, 1, compacts=False), "gpu": gpu_ops}.get(
        back_end, lambda: ReferenceOps(torch.device("cpu"), torch.bfloat16)
    )
    footprints = []
    for rank in ranks or sorted({0, size - 1}):
        runner = new_runner(folder, new_ops(), rank=rank, size=size, gathers=back_end == "cpu", **fields)
        wanted = pb.Slice(dtype="bfloat16", gpu="0" * (back_end == "gpu"), reference_kernels=back_end == "reference")
        wanted.MergeFrom(runner.slice)
        planned = Sizer(models.describe(wanted.config_json, wanted.model_impl), wanted).measure(rank, size)
        assert planned.loaded_bytes == pytest.approx(held_bytes([runner.decoder, runner.images]), rel=0.005)
        # The loader's own counter leaves out vectors, and so cannot be more.
        assert 0.75 * (planned.weight_bytes - planned.tower_bytes) < runner.decoder.weight_bytes <= planned.weight_bytes
        real, cache = runner.decoder.cache_plan, planned.cache
        assert (cache.block_bytes, cache.windows) == (real.block_bytes, real.windows)
        assert planned.state_bytes == runner.state_bytes
        footprints.append(planned)
    return footprints[0]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in ("glm_moe_dsa", "nemotron_h") else SLOW) for case in ALL_CASES]
)
def test_every_family(tmp_path, case):
    _, publish = cases.save_case(tmp_path, case)
    publish(tmp_path)
    check(tmp_path, 2)


@SLOW
@pytest.mark.parametrize("variant", variants.VARIANTS)
def test_gemma4(tmp_path, variant):
    variants.save_variant(tmp_path, variant)
    variants.as_published(tmp_path, variant)
    check(tmp_path, 2)


@SLOW
def test_a_model_that_runs_through_transformers(tiny):
    check(tiny, 2, model_impl="transformers")


@SLOW
def test_an_image_tower_is_whole_on_every_rank(tmp_path):
    vision.save_qwen3(tmp_path)
    with_tower, without = check(tmp_path, 2, image_settings="{}"), check(tmp_path, 2)
    assert with_tower.weight_bytes - without.weight_bytes == with_tower.tower_bytes > 0


@SLOW
def test_compact_weights_take_less_than_planned(dense):
    ops = CpuOps(torch.bfloat16, 1)
    real, planned = held_bytes(new_runner(dense, ops).decoder), check(dense, 1).loaded_bytes
    assert 0.7 * planned < real < planned * (0.97 if ops.instruction_set in COMPACT_SETS else 1.005)


def test_reference_kernels_widen_codes(tiny):
    assert check(tiny, 1, "reference", quantization="int8").weight_bytes == check(tiny, 1, "reference").weight_bytes


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Layers 1 and 2 have equal specs, so only their codings can tell them apart."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "mlp_only_layers": [0]}
    save_tiny(folder := tmp_path_factory.mktemp("dense"), "qwen3_moe", head_dim=64, **SIZES, **experts)
    return folder


def in_blocks(matrix):
    scales = torch.ones([-(-size // 128) for size in matrix.shape])
    return {"weight": matrix.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def as_integers(matrix):
    words = torch.zeros(len(matrix), matrix.shape[1] // 8, dtype=torch.int32)
    return {"weight_packed": words, "weight_scale": torch.ones(len(matrix), matrix.shape[1] // 32)}


def as_mxfp4(matrix):
    pairs = torch.zeros(len(matrix), matrix.shape[1] // 2, dtype=torch.uint8)
    return {"weight_packed": pairs, "weight_scale": pairs[:, ::16] + 127}


def as_gptq(bits, size):
    def write(matrix):
        groups = torch.arange(matrix.shape[1]) // size
        return packing.pack("gptq", *packing.round_to_nearest(matrix, groups, bits)[:3], groups, bits)

    return write


def nvfp4(matrix):
    return packing.to_nvfp4(matrix)[0]


def fp8(matrix):
    return packing.to_fp8(matrix)[0]


def compressed(ignore, *groups):
    named = {str(n): {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ignore}


FP8, NVFP4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4"}
CODINGS = {
    "fp8-blocks": (
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["gate", "lm_head"]},
        {"_proj": in_blocks},
    ),
    "modelopt-blocks": ({"quant_algo": "FP8_PB_WO"}, {"_proj": in_blocks}),
    "modelopt-globs": (
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1.*", "*.0.self_attn*"]},
        {r"layers\.1\.|0\.self_attn": None, "_proj": nvfp4},
    ),
    "modelopt-mixed": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"lm_head": NVFP4, "model.layers.2.self_attn": FP8, "model.layers.2.mlp.experts": NVFP4}
            | {f"model.layers.1.mlp.experts.{n}.down_proj": FP8 for n in range(3)},
        },
        {r"2\.self_attn.*_proj|1\.mlp.*down": fp8, r"lm_head|2\.mlp\.experts": nvfp4},
    ),
    "one-dense-expert": (
        {"quant_algo": "FP8", "exclude_modules": ["model.layers.2.mlp.experts.2*"]},
        {r"2\.mlp\.experts\.2": None, "_proj": fp8},
    ),
    "compressed-regexes": (
        compressed(
            ["re:.*self_attn.*"],
            (["Linear"], {"num_bits": 4, "group_size": 32}),
            ([r"re:.*\.2\.mlp\.experts.*"], {"type": "float", "num_bits": 4, "group_size": 32}),
        ),
        {"self_attn": None, r"2\.mlp\.experts": as_mxfp4, "_proj": as_integers},
    ),
    "gptq-dynamic": (
        {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "dynamic": {r"-:.*\.0\.mlp": {}, r"+:.*\.2\.": {"bits": 8, "group_size": 32}},
        },
        {r"0\.mlp\.(gate|up|down)": None, r"layers\.2\..*_proj": as_gptq(8, 32), "_proj": as_gptq(4, 128)},
    ),
}
"""Each has its config's settings, and what the first pattern that matches a module's name writes for it."""


@pytest.mark.parametrize("back_end", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "coding", [pytest.param(coding, marks=() if coding == "modelopt-globs" else SLOW) for coding in CODINGS]
)
def test_every_coding(dense, tmp_path, coding, back_end):
    settings, writers = CODINGS[coding]
    tensors = {}
    for name, tensor in load_file(dense / "model.safetensors").items():
        write = next((write for pattern, write in writers.items() if re.search(pattern, name)), None)
        parts = write(tensor) if write else {"weight": tensor}
        tensors |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(dense / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    check(tmp_path, 2, back_end)


@SLOW
@pytest.mark.parametrize("back_end", ["cpu", "gpu"])
@pytest.mark.parametrize(("format", "shuffled"), [("awq", False), ("gptq", True)])
def test_awq_and_shuffled_gptq(dense, tmp_path, format, shuffled, back_end):
    packing.save_packed(dense, tmp_path, format, 64, shuffled, left_dense=["mlp.gate.weight"])
    check(tmp_path, 2, back_end)


@SLOW
@pytest.mark.parametrize("back_end", ["cpu", "gpu"])
def test_int8_rounds_the_output_matrix_too(dense, back_end):
    check(dense, 2, back_end, quantization="int8")


def test_held_bytes_counts_each_storage_once_and_whole():
    whole, other = torch.zeros(10, 4), torch.zeros(3, dtype=torch.uint8)
    holder = SimpleNamespace(views=[whole[0], whole[1]], function=lambda: other)
    assert (held_bytes(holder), held_bytes(holder, apart_from=[whole])) == (163, 3)


def test_layers_that_are_alike_are_read_once(dense, monkeypatch):
    config = json.loads((dense / "config.json").read_text()) | {"num_hidden_layers": 50}
    wanted = pb.Slice(config_json=json.dumps(config), dtype="bfloat16", gpu="0", max_model_len=64)
    prefixes, read = [], MlpReader.read
    monkeypatch.setattr(MlpReader, "read", lambda self, at, shape: prefixes.append(at) or read(self, at, shape))
    Sizer(models.describe(wanted.config_json), wanted).measure(0, 1)
    assert prefixes == ["model.layers.0.", "model.layers.1."]
