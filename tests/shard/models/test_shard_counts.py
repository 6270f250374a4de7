"""With all-gathers, no bit of a result depends on the number of shards."""

import pytest
import torch

from phalanx.kernels.cpu import _native
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices
from phalanx.shard.weights.partition import split
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.models import real_folder, save_tiny_llama
from tests.packing import save_packed
from tests.shard.models.cases import CASES, ORIGINAL, save_case
from tests.shard.models.expected import prompt_of
from tests.shard.models.ranks import Ranks

SIZES = (2, 3, 4, 5, 8)


def results(folder, size, max_tokens=3, **options):
    with Ranks(folder, size, **options) as ranks:
        found = ranks.generate([prompt_of(ORIGINAL - 2), prompt_of(5)], max_tokens, prompt_logprobs=20)
    assert all(len(logprobs) == max_tokens for _, logprobs in found)
    return [(sequence.output, sequence.scores, logprobs) for sequence, logprobs in found]


def check(folder, sizes=SIZES, **options):
    expected = results(folder, 1, **options)
    for size in sizes:
        assert results(folder, size, **options) == expected, size


@pytest.mark.parametrize("case", CASES)
def test_each_family(tmp_path, case):
    save_case(tmp_path, case)[1](tmp_path)
    check(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_each_type_and_instruction_set(tmp_path, dtype, instruction_set):
    save_tiny_llama(tmp_path)
    check(tmp_path, new_ops=lambda: CpuOps(dtype, 1, instruction_set=instruction_set))


@pytest.mark.parametrize("case", ["llama-dynamic-biases", "gpt2-options", "internlm2", "granitemoe", "gpt_oss"])
def test_int8(tmp_path, case):
    save_case(tmp_path, case)[1](tmp_path)
    check(tmp_path, quantization="int8")


@pytest.mark.parametrize(
    ("case", "format", "options"),
    [
        ("qwen2-later-windows", "awq", {}),
        ("llama3", "gptq", {}),
        ("phi3-window", "gptq", {"shuffled": True}),
        ("qwen3", "gptq_v2", {"shuffled": True, "bits": 8}),
    ],
)
def test_each_packed_format(tmp_path, case, format, options):
    save_case(source := tmp_path / "dense", case, intermediate_size=224)[1](source)
    save_packed(source, tmp_path / "packed", format, 32, **options)
    check(tmp_path / "packed")


def test_over_gloo(tmp_path):
    save_tiny_llama(tmp_path, num_hidden_layers=2)
    expected = results(tmp_path, 1)
    for size in (2, 5, 8):
        assert results(tmp_path, size, transport=pb.TRANSPORT_GLOO) == expected


@pytest.mark.parametrize(("quantization", "sizes"), [("", SIZES), ("int8", (4,))])
def test_real_weights(quantization, sizes):
    options = {"new_ops": lambda: CpuOps(torch.bfloat16, 1), "vocab_size": 49_152, "quantization": quantization}
    check(real_folder(), sizes, **options)


def test_an_all_reduce_does_depend_on_it(tmp_path):
    save_tiny_llama(tmp_path)
    assert results(tmp_path, 2, gathers=False) != results(tmp_path, 1, gathers=False) == results(tmp_path, 1)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_int8_rounds_a_matrix_alike_however_its_columns_are_split(tmp_path, size):
    save_tiny_llama(tmp_path, intermediate_size=384)
    checkpoint = Checkpoint([tmp_path / "model.safetensors"], lambda done, total: None)
    matrices = Matrices(checkpoint, read_scheme({}, "int8"), CpuOps(torch.float32, 1))

    def read(columns):
        return matrices.read("model.layers.0.mlp.down_proj", (96, 384), range(96), columns).dense()

    assert torch.equal(torch.cat([read(columns) for columns in split(384, size, 16)], 1), read(range(384)))
