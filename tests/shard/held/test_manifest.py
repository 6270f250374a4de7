"""A slice that is rebuilt from its manifest gives the bits of one that was never held."""

import json
from dataclasses import dataclass

import pytest
import torch

from phalanx.kernels.cpu.compact import COMPACT_SETS, CompactWeight
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cuda.experts.bank import stack
from phalanx.kernels.ops import Weight
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.held_set import chunk_source
from phalanx.shard.held.manifest import Manifest, describe
from phalanx.shard.held.packer import ChunkPacker
from tests.models import save_tiny
from tests.packing import save_packed
from tests.shard.held.rig import FILES, HELD, LocalWorker, new_load
from tests.shard.models import cases
from tests.shard.models.gemma4.variants import VARIANTS, save_variant
from tests.vision.models import QWEN3_PROCESSOR
from tests.vision.pictures import noise

CPU = torch.device("cpu")
ALL_CASES = [*cases.CASES, *cases.HYBRIDS, *cases.LATENT, *cases.SIGMOID_ROUTED]
DISTINCT = (
    "gpt_oss",
    "qwen2_moe",
    "olmo2",
    "gemma3",
    "phi3-longrope",
    "gpt2",
    "qwen3_5",
    "nemotron_h",
    "lfm2",
    "deepseek_v32",
)
"""Between them, these have each kind of part."""


def compare(folder, key, **fields):
    """Returns a worker that holds nothing, and one that has mapped what a third committed."""
    plain, mapper = LocalWorker(), LocalWorker()
    plain.load(new_load(folder, b"", **fields))
    written = LocalWorker().load(load := new_load(folder, key, **fields))
    assert (written.weights_origin, written.unheld_reason) == (FILES, "")
    load.identity.weights_id = written.weights_id
    load.slice.max_num_batched_tokens += 1
    hidden = folder.rename(f"{folder}-hidden")
    try:
        mapped = mapper.load(load)
    finally:
        hidden.rename(folder)
    assert (mapped.weights_origin, mapped.weight_bytes) == (HELD, written.weight_bytes)
    assert mapper.canary() == plain.canary()
    if load.slice.size == 1:
        assert torch.equal(mapper.logits(), plain.logits())
    return plain, mapper


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case if case in DISTINCT else pytest.param(case, marks=pytest.mark.large) for case in dict.fromkeys(ALL_CASES)],
)
def test_each_family(tmp_path, key, case):
    _, publish = cases.save_case(tmp_path, case)
    publish(tmp_path)
    compare(tmp_path, key)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_gemma_4(tmp_path, key, variant):
    save_variant(tmp_path, variant)
    compare(tmp_path, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"quantization": "int8", "dtype": "bfloat16"},
        {"quantization": "int8", "fallbacks": {"quantized_linear": "planted"}},
        {"reference_kernels": True},
        {"size": 2, "gathers": True},
        {"model_impl": "transformers"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_experts_in_other_layouts(tmp_path, key, fields):
    cases.save_case(tmp_path, "mixtral")
    compare(tmp_path, key, **fields)


@pytest.mark.slow
def test_compact_weights(tmp_path, key):
    save_tiny(tmp_path, "llama", hidden_size=384, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    _, mapper = compare(tmp_path, key, dtype="bfloat16")
    decoder = mapper.rank._runner.decoder
    kinds = {type(weight) for weight in (decoder._embedding, decoder._layers[0][1].body.up)}
    assert kinds == {CompactWeight if decoder.ops.instruction_set in COMPACT_SETS else Weight}


@pytest.mark.slow
def test_packed_codes_in_a_shuffled_order(tmp_path, key):
    save_tiny(tmp_path / "dense", "llama", num_hidden_layers=1, intermediate_size=128)
    save_packed(tmp_path / "dense", tmp_path / "packed", "gptq", 32, shuffled=True)
    compare(tmp_path / "packed", key)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("molmo", marks=pytest.mark.large)])
def test_a_tower(tmp_path, key, family):
    from tests.vision.models import save_molmo, save_qwen3

    save_molmo(tmp_path) if family == "molmo" else save_qwen3(tmp_path, family)
    workers = compare(tmp_path, key, image_settings=json.dumps({} if family == "molmo" else QWEN3_PROCESSOR))
    towers = [worker.runner.images.tower for worker in workers]
    pixels = towers[0].side.cut(noise(60, 90)).pieces[0].pixels
    assert torch.equal(*(tower.encode(pixels, 1, lambda: None) for tower in towers))


def rebuilt(part, packer):
    text = json.dumps(describe({"part": part}, packer, {}))
    return Manifest(json.loads(text), packer.places, CPU).get("part"), len(text)


def test_a_manifest_does_not_grow_with_the_experts():
    ops, sizes = CpuOps(torch.float32, 1), []
    for count in (4, 384):
        ops.home = packer = ChunkPacker(CPU, chunk_source)
        experts = ops.pack_experts(((torch.full((16, 16), float(n)), torch.ones(16)) for n in range(count)), count)
        copy, size = rebuilt(experts, packer)
        assert torch.equal(copy.addresses, experts.addresses)
        assert torch.equal(copy.weights[-1].data, experts.weights[-1].data)
        sizes.append(size)
    assert sizes[1] < sizes[0] + 20


def test_a_gpus_bank_keeps_its_padding_and_points_to_its_new_place():
    matrices = torch.rand(5, 3, 7, generator=torch.Generator().manual_seed(0))
    bank = stack((Weight(matrix, matrix[:, 0], 3, 7) for matrix in matrices), 5)
    packer = ChunkPacker(CPU, chunk_source)
    copy, _ = rebuilt(packer.keep(bank), packer)
    assert packer.used == [2 * 768]
    assert torch.equal(copy.parts["data"], matrices) and copy.parts["data"].stride() == bank.parts["data"].stride()
    rows = [[copy.parts[name][n].data_ptr() for name in ("data", "bias")] + [0] * 4 for n in range(5)]
    assert copy.addresses.tolist() == rows != bank.addresses.tolist()
    assert [weight.bias.data_ptr() for weight in copy.weights] == [row[1] for row in rows]


def test_only_plain_data_of_our_own_is_described_or_rebuilt():
    @dataclass
    class Stranger:
        pass

    packer = ChunkPacker(CPU, chunk_source)
    for part in (Stranger(), lambda: None):
        with pytest.raises(CannotHoldError, match="not plain data"):
            rebuilt(part, packer)
    for module, name in (("collections", "Counter"), ("phalanx.shard.reporter", "Findings")):
        with pytest.raises(ValueError, match="not a record"):
            Manifest({"parts": {"part": ["record", module, name, {}]}, "objects": []}, packer.places, CPU).get("part")
