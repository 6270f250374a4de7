"""packed.safetensors holds random [32, 128] matrices in groups of 64, as others' code packs and unpacks them.

They are from AutoAWQ 0.2.7 (WQLinear_GEMM.from_linear, dequantize_gemm) and AutoGPTQ 0.7.1 (qlinear_cuda's pack and
forward).
"""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices, as_tensor
from phalanx.shard.weights.quantization.rounding import quantize
from phalanx.shard.weights.quantization.scheme import Scheme, read_scheme
from tests.packing import pack, round_to_nearest

THEIRS = Path(__file__).with_name("packed.safetensors")
SCHEMES = {
    "awq": Scheme("awq", 4, 64),
    "gptq": Scheme("gptq", 4, 64),
    "gptq_shuffled": Scheme("gptq", 4, 64),
    "gptq_8": Scheme("gptq", 8, 64),
}


def matrices(path, scheme):
    return Matrices(
        Checkpoint([path], lambda done, total: None), scheme, ReferenceOps(torch.device("cpu"), torch.float32)
    )


@pytest.mark.parametrize("name", SCHEMES)
def test_any_part_is_what_the_formats_own_code_unpacks(name):
    rng, dense = random.Random(0), load_file(THEIRS)[f"{name}.dense"].float()

    def some(size):
        return (
            range(*sorted(rng.sample(range(size + 1), 2)))
            if rng.random() < 0.7
            else torch.tensor(rng.sample(range(size), 9))
        )

    for rows, columns in [(range(32), range(128))] + [(some(32), some(128)) for _ in range(40)]:
        part = matrices(THEIRS, SCHEMES[name]).read(name, (32, 128), rows, columns)
        assert part.group_size in (32, 64, 128)
        assert torch.equal(part.dense(), dense[as_tensor(rows)][:, as_tensor(columns)])


@pytest.mark.parametrize("name", SCHEMES)
def test_the_tests_packer_writes_their_bytes(name):
    theirs, scheme = load_file(THEIRS), SCHEMES[name]
    groups = theirs.get(f"{name}.g_idx", torch.arange(128) // 64).long()
    whole = matrices(THEIRS, scheme).read(name, (32, 128), range(32), range(128))
    codes = theirs[f"{name}.dense"] / whole.scales[:, groups] + whole.zeros[:, groups]
    for key, ours in pack(scheme.format, codes, whole.zeros, whole.scales, groups, scheme.bits).items():
        assert torch.equal(ours, theirs[f"{name}.{key}"])


@pytest.mark.parametrize(("format", "group_size"), [("gptq_v2", 32), ("gptq", -1), ("awq", 256)])
def test_other_group_sizes_and_a_zero_of_zero(tmp_path, format, group_size):
    groups = torch.arange(256) // (group_size % 257)
    *parts, dense = round_to_nearest(torch.rand(8, 256, generator=torch.Generator().manual_seed(0)), groups)
    save_file(
        {f"m.{key}": part for key, part in pack(format, *parts, groups).items()}, path := tmp_path / "m.safetensors"
    )
    read = matrices(path, Scheme(format, 4, group_size)).read("m", (8, 256), range(8), range(256))
    assert torch.equal(read.dense(), dense)
    assert read.sources is None


def test_ranks_get_whole_groups_however_they_are_shuffled():
    shuffled = matrices(THEIRS, SCHEMES["gptq_shuffled"])
    shares = shuffled.order_inputs("gptq_shuffled", 128).split(shuffled.input_unit("gptq_shuffled", 128))
    assert sorted(torch.cat(shares).tolist()) == list(range(128))
    for share in shares:
        part = shuffled.read("gptq_shuffled", (32, 128), range(32), share)
        assert (part.sources, part.scales.shape) == (None, (32, 1))


@pytest.mark.parametrize("columns", [5, 200, 256])
def test_int8_is_within_half_a_step(columns):
    matrix = torch.randn(9, columns, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 2, 9)[:, None]
    matrix[4] = 0
    assert ((quantize(matrix, 8).dense() - matrix).abs() <= 0.51 * matrix.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize(
    ("settings", "requested", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "", "quantised with bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "", "version 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "", "zero_point False"),
        ({"quant_method": "gptq", "bits": 3}, "", "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "", "group_size 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "", "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"mlp": {"bits": 3}}}, "", "bits 3.*dynamic rule 'mlp'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:mlp": {"adapter": {"rank": 8}}}}, "", "adapter"),
        ({"quant_method": "gptq", "bits": 4}, "awq", "the checkpoint is gptq"),
        (None, "awq_marlin", "not quantised"),
    ],
)
def test_other_quantisation_is_refused_by_name(settings, requested, cause):
    with pytest.raises(ConfigError, match=cause):
        read_scheme({"quantization_config": settings}, requested)
