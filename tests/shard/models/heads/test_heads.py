"""Each family's prediction head against its reference, and checkpoints whose head cannot be used."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.device.self_check import check_kernels
from phalanx.shard.weights.checkpoint import DummyCheckpoint
from phalanx.shard.weights.formats import ChangedError
from tests.packing import save_packed, to_nvfp4
from tests.shard.models.checkpoints import edit_config, edit_tensors
from tests.shard.models.expected import prompt_of
from tests.shard.models.heads.reference import FAMILIES, save_with_head
from tests.shard.models.heads.rig import head_logits, load, open_checkpoint
from tests.shard.models.latent.test_quantized_latent import BLOCK, SIZES, in_fp8_blocks
from tests.shard.runner.drafting.rig import DraftingRanks

pytestmark = pytest.mark.slow
TOKENS = prompt_of(40)
HIDDEN = torch.randn(len(TOKENS), 96, generator=torch.Generator().manual_seed(0))
CHUNKS = (19, 17, 1, 1, 2)


def logits_of(folder, size=1, chunks=CHUNKS, follows=0, **options):
    return head_logits([load(folder, rank, size, **options) for rank in range(size)], TOKENS, HIDDEN, chunks, follows)


@pytest.mark.parametrize(
    "case", [*FAMILIES[:4], *(pytest.param(case, marks=pytest.mark.large) for case in FAMILIES[4:])]
)
def test_a_head_gives_the_logits_of_its_reference_with_the_same_bits_however_it_is_split(tmp_path, case):
    reference = save_with_head(tmp_path, case)
    with torch.no_grad():
        expected = reference.model.lm_head(reference.states(torch.tensor([TOKENS]), HIDDEN[None]))[0]
    torch.testing.assert_close(ours := logits_of(tmp_path), expected, atol=3e-4, rtol=0)
    assert torch.equal(logits_of(tmp_path, 3, (7, 23, 10), follows=2), ours[30:])
    torch.testing.assert_close(logits_of(tmp_path, 2, gathers=False), expected, atol=3e-4, rtol=0)

    decoder = load(tmp_path, checkpoint=(checkpoint := open_checkpoint(tmp_path)))
    checkpoint.unused = "^$"
    checkpoint.refuse_unread()
    plain = load(tmp_path, checkpoint=(unread := open_checkpoint(tmp_path)), with_head=False)
    unread.refuse_unread()
    assert plain.head is None
    assert (plain.cache_plan, unread.digest()) == (decoder.cache_plan, checkpoint.digest())


def test_a_head_has_no_embedding_or_output_matrix_of_its_own(tmp_path):
    reference = save_with_head(tmp_path, "qwen3_5", tie_word_embeddings=True, intermediate_size=192)
    added = load(tmp_path).weight_bytes - load(tmp_path, with_head=False).weight_bytes
    assert added == sum(matrix.nbytes for matrix in reference.tensors().values() if matrix.dim() == 2)


def with_dense_head(packed, dense):
    """As NVIDIA publishes them."""
    is_head = {name: name.startswith("model.layers.2.") for name in packed}
    kept = {name: values for name, values in packed.items() if not is_head[name]}
    return kept | {name: values for name, values in dense.items() if is_head[name]}


@pytest.mark.parametrize("form", ["fp8", "dense beside fp8", "gptq"])
def test_a_head_in_a_quantised_checkpoint_is_read_by_the_types_of_its_tensors(tmp_path, form):
    source, folder = tmp_path / "dense", tmp_path / "packed"
    if form == "gptq":
        save_with_head(source, "qwen3_5", intermediate_size=128)
        dense = save_packed(source, folder, form, 32, shuffled=True, left_dense=("in_proj_a.", "in_proj_b."))
    else:
        save_with_head(source, "deepseek_v32", **SIZES)
        packed, dense = in_fp8_blocks(load_file(source / "model.safetensors"))
        folder.mkdir()
        save_file(packed if form == "fp8" else with_dense_head(packed, dense), folder / "model.safetensors")
        (folder / "config.json").write_text((source / "config.json").read_text())
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    edit_tensors(source, lambda tensors: tensors | dense)
    torch.testing.assert_close(ours := logits_of(folder), logits_of(source), atol=1e-3, rtol=0)
    assert torch.equal(logits_of(folder, 2), ours)


@pytest.mark.parametrize(
    ("case", "packed_names"),
    [
        ("qwen3_5_moe", r"mlp\..*_proj|mtp\.fc"),
        ("deepseek_v3", r"layers\.[01]\.mlp.*proj"),
        ("deepseek_v3", "mlp.*proj"),
    ],
    ids=["qwen3_5_moe", "dense head", "deepseek_v3"],
)
def test_the_head_of_an_nvfp4_checkpoint_matches_its_dequantised_self(tmp_path, case, packed_names):
    sizes = {"intermediate_size": 112, "moe_intermediate_size": 80, "shared_expert_intermediate_size": 48}
    save_with_head(source := tmp_path / "dense", case, **sizes)
    shutil.copytree(source, folder := tmp_path / "packed")
    packed, dense = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        parts, dense[name] = to_nvfp4(values) if re.search(packed_names, name) else ({}, values)
        packed |= {name.removesuffix("weight") + key: part for key, part in parts.items()} or {name: values}
    save_file(packed, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    edit_tensors(source, lambda _: dense)
    torch.testing.assert_close(ours := logits_of(folder), logits_of(source), atol=1e-3, rtol=0)
    assert torch.equal(logits_of(folder, 3), ours)
    heads = (load(each).head.weights.packed_bytes for each in (folder, source))
    assert (next(heads) < next(heads)) == (packed_names[0] != "l")


def test_the_self_check_tries_the_kernels_that_only_a_head_uses(tmp_path):
    class Swapping(CpuOps):
        def join_columns(self, left, right):
            return super().join_columns(right, left)

    save_with_head(tmp_path, "glm4_moe")
    for with_head in (False, True):
        ops, specimens = Swapping(torch.float32, 1), Specimens()
        subject = load(tmp_path, ops=ops, specimens=specimens, with_head=with_head).subject(specimens, 257)
        assert bool(check_kernels(ops, subject, lambda _: None)) == with_head


def test_a_model_loads_without_a_head_that_is_absent_or_damaged_and_says_why(tmp_path):
    save_with_head(tmp_path, "qwen3_5_moe")
    whole, last = load_file(tmp_path / "model.safetensors"), "mtp.layers.0.mlp.shared_expert.down_proj.weight"
    plain = load(tmp_path, specimens=(expected := Specimens()), with_head=False)
    problems = {
        "no tensor's name begins with mtp.layers.0": {n: t for n, t in whole.items() if not n.startswith("mtp.")},
        "lacks mtp.norm.weight": {name: values for name, values in whole.items() if name != "mtp.norm.weight"},
        f"{last} has shape [2, 2]": whole | {last: torch.ones(2, 2)},
        "is stored as torch.int8": whole | {"mtp.fc.weight": whole["mtp.fc.weight"].to(torch.int8)},
    }
    for problem, tensors in problems.items():
        save_file(tensors, path := tmp_path / "other.safetensors")
        path.replace(tmp_path / "model.safetensors")
        decoder = load(tmp_path, checkpoint=(checkpoint := open_checkpoint(tmp_path)), specimens=(seen := Specimens()))
        checkpoint.refuse_unread()
        assert decoder.head is None
        assert problem in decoder.head_problem
        assert (decoder.weight_bytes, seen.counts) == (plain.weight_bytes, expected.counts)
    assert load(tmp_path, checkpoint=DummyCheckpoint(lambda done, total: None)).head


def test_only_changed_files_and_a_lack_of_memory_under_a_head_stop_the_load(tmp_path):
    def load_despite(error):
        cover = (checkpoint := open_checkpoint(tmp_path)).digests.cover

        def fail_in_head(name, *span):
            if name.startswith("mtp."):
                raise error(name)
            cover(name, *span)

        checkpoint.digests.cover = fail_in_head
        return load(tmp_path, checkpoint=checkpoint)

    save_with_head(tmp_path, "qwen3_5")
    assert "cannot be loaded" in load_despite(ValueError).head_problem
    for error in (ChangedError, torch.OutOfMemoryError):
        with pytest.raises(error):
            load_despite(error)


@pytest.mark.parametrize(
    ("case", "settings", "problem"),
    [
        ("qwen3_5", {"mtp_num_hidden_layers": 0}, "mtp_num_hidden_layers is 0"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, "sets mtp_use_dedicated_embeddings"),
        ("nemotron_h", {"mtp_layers_block_type": ["mamba", "moe"]}, "only attention and then experts"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        ("deepseek_v3", {"model_type": "kimi_k2"}, "no prediction head for kimi_k2"),
    ],
)
def test_settings_that_rule_out_the_head_do_not_rule_out_the_model(tmp_path, case, settings, problem):
    save_with_head(tmp_path, case)
    assert problem in models.describe(json.dumps(edit_config(tmp_path, **settings))).head


def test_a_preemption_changes_no_guess(tmp_path):
    save_with_head(tmp_path, "qwen3_5")
    drafter, runs = pb.Drafter(is_head=True, lanes=2, lane_tokens=96), []
    for num_blocks in (40, 5):
        with DraftingRanks(tmp_path, 1, drafter, num_blocks=num_blocks) as ranks:
            ranks.generate([prompt_of(25), prompt_of(25, 3)], 30)
            assert bool(ranks.engine.batcher.preemptions) == (num_blocks == 5)
        runs.append({repr((prompt, output)): run for prompt, output, run in ranks.guessed})
    assert runs[0] == runs[1] != {}
