"""Gemma 4 on random weights: against transformers, and bit for bit however it is run."""

import random
import re
import shutil
from unittest import mock

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.weights.checkpoint import Checkpoint
from tests.packing import to_nvfp4
from tests.shard.models import test_logits, test_speculation
from tests.shard.models.checkpoints import edit_config, edit_tensors
from tests.shard.models.expected import prompt_of
from tests.shard.models.gemma4.variants import (
    VARIANTS,
    as_published,
    save_variant,
    with_a_module_for_each_expert,
)
from tests.shard.models.ranks import Ranks
from tests.shard.stand_ins import self_check

PROMPTS = [prompt_of(45), prompt_of(6, stride=5)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {variant: tmp_path_factory.mktemp(variant) for variant in VARIANTS}
    return {variant: (save_variant(folder, variant), folder) for variant, folder in folders.items()}


def results(ranks, prompts=PROMPTS, **options):
    found = ranks.generate(prompts, 9, **{"prompt_logprobs": 5} | options)
    assert all(len(logprobs) == 9 for _, logprobs in found)
    return [(sequence.output, sequence.scores, logprobs) for sequence, logprobs in found]


def run(folder, size=1, prompts=PROMPTS, **options):
    with Ranks(folder, size, **options) as ranks:
        return results(ranks, prompts)


def results_through_restores(ranks):
    with mock.patch.object(CpuOps, "copy_in", autospec=True, side_effect=CpuOps.copy_in) as copy_in:
        found = results(ranks, prompt_logprobs=None, fail_at=(3, 8))
    assert copy_in.called
    return found


def load_all(folder):
    checkpoint = Checkpoint([folder / "model.safetensors"], lambda done, total: None)
    model = models.describe((folder / "config.json").read_text())
    Decoder(model, checkpoint, CpuOps(torch.float32, 1), 0, 1, 64)
    checkpoint.refuse_unread()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers_past_the_window(saved, variant):
    test_logits.check(*saved[variant], sizes=(1, 4))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_bits_alone_in_a_batch_in_any_chunks_and_on_3_shards(saved, variant):
    _, folder = saved[variant]
    expected = run(folder)
    assert [run(folder, prompts=[prompt], step_tokens=64)[0] for prompt in PROMPTS] == expected
    assert run(folder, step_tokens=7) == expected
    assert run(folder, 3) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_bits_through_a_restore_and_with_guesses(saved, variant):
    _, folder = saved[variant]
    with Ranks(folder, 1) as ranks:
        expected = results(ranks, prompt_logprobs=None)
    with Ranks(folder, 3) as ranks:
        assert results_through_restores(ranks) == expected
        for seed in range(2):
            test_speculation.check(ranks, random.Random(seed), [prompt_of(18, 3), prompt_of(5)], 20)
        test_speculation.assert_guessed_right_and_wrong(ranks, 3)


@pytest.mark.parametrize(
    ("variant", "experts"), [("small", ""), ("experts", ""), ("experts", "experts"), ("experts", "moe.experts")]
)
def test_a_published_layout_gives_the_same_bits_and_leaves_no_stray_tensor(saved, tmp_path, variant, experts):
    shutil.copytree(folder := saved[variant][1], tmp_path, dirs_exist_ok=True)
    as_published(tmp_path, variant)
    if experts:
        with_a_module_for_each_expert(tmp_path, experts)
    load_all(tmp_path)
    assert run(tmp_path) == run(folder)


def test_modelopts_nvfp4_experts_match_their_dequantised_selves(tmp_path):
    model = save_variant(tmp_path, "experts")
    as_published(tmp_path, "experts")
    with_a_module_for_each_expert(tmp_path, "experts")

    def quantise(tensors):
        for found in filter(None, [re.fullmatch(r"(.*\.(\d+)\.experts\.(\d+)\.(\w+)\.)weight", n) for n in tensors]):
            name, module, layer, expert, part = found.group(*range(5))
            packed, dense = to_nvfp4(tensors[name])
            tensors |= {module + key: tensor for key, tensor in packed.items()}
            experts = model.model.layers[int(layer)].experts
            gate, up = experts.gate_up_proj.data[int(expert)].chunk(2)
            {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data[int(expert)]}[part].copy_(dense)
        assert any(name.endswith("weight_scale_2") for name in tensors)
        return tensors

    edit_tensors(tmp_path, quantise)
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    test_logits.check(model, tmp_path, (1, 3))


def test_values_that_the_config_does_not_call_for_are_refused(saved, tmp_path):
    shutil.copytree(saved["experts"][1], tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.2.self_attn.v_proj.weight": torch.ones(64, 96)})
    with pytest.raises(ConfigError, match=r"has model\.layers\.2\.self_attn\.v_proj\.weight"):
        load_all(tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_sound_kernels_pass_the_self_check_at_the_real_head_sizes(tmp_path, variant):
    save_variant(tmp_path, variant, head_dim=256, global_head_dim=512, num_attention_heads=2, num_key_value_heads=1)
    assert self_check(tmp_path, CpuOps(torch.bfloat16, 1))[1] == {}
