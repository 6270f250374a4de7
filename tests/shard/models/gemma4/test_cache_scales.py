"""Attention over an FP8 cache, with a checkpoint's scales. The model has layers that read other layers' caches."""

import functools

import pytest
import torch
from transformers.models.gemma4 import modeling_gemma4

from phalanx.kernels.cpu.ops import CpuOps
from tests.models import save_tiny_llama
from tests.shard.models.checkpoints import edit_tensors
from tests.shard.models.expected import prompt_logprobs, prompt_of
from tests.shard.models.gemma4.test_gemma4 import PROMPTS, results_through_restores, run
from tests.shard.models.gemma4.variants import save_variant
from tests.shard.models.ranks import Ranks

# No two differ by a power of two, so each rounds in its own way. Layer 1's values saturate.
SCALES = [(0.011, 0.07), (0.9, 0.003), (0.23, 0.017), (0.05, 0.6), (0.4, 0.031)]
SOURCES = [0, 1, 2, 2, 1]
FP8 = {"new_ops": functools.partial(CpuOps, torch.float32, 1, fp8_cache=True), "fp8_cache": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = save_variant(folder := tmp_path_factory.mktemp("scaled"), "small")
    scales = {
        f"model.layers.{layer}.self_attn.{letter}_proj.{letter}_scale": torch.tensor(scale)
        for layer, pair in enumerate(SCALES)
        for letter, scale in zip("kv", pair, strict=True)
    }
    edit_tensors(folder, lambda tensors: tensors | scales)
    return model, folder


def distance(model, prompt, scores, scales=None):
    """The mean error of our log-probabilities, if transformers rounds each layer's keys and values with `scales`."""
    attend = modeling_gemma4.eager_attention_forward

    def rounded(module, queries, keys, values, *rest, **options):
        pairs = zip((keys, values), scales[module.layer_idx], strict=True)
        cached = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs)
        return attend(module, queries, *cached, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_gemma4, "eager_attention_forward", rounded if scales else attend)
        expected = prompt_logprobs(model, prompt).gather(1, torch.tensor([entry.top_token_ids for entry in scores]))
    return float((torch.tensor([entry.top_logprobs for entry in scores]) - expected).abs().mean())


def test_each_layer_rounds_with_the_scales_of_the_cache_that_it_reads(saved):
    (model, folder), prompt = saved, prompt_of(45)
    ((_, scores, _),) = run(folder, prompts=[prompt], **FP8)
    right = distance(model, prompt, scores, [SCALES[source] for source in SOURCES])
    swapped = [SCALES[source][::-1] for source in SOURCES]
    wrong = [distance(model, prompt, scores, scales) for scales in (SCALES, swapped, [(1, 1)] * 5, None)]
    assert right < 0.002
    assert min(wrong) > 0.008


def test_without_scales_an_fp8_cache_is_near_transformers(tmp_path):
    # Random weights make Gemma's unscaled scores far sharper than trained ones, so this model is a Llama.
    model, prompt = save_tiny_llama(tmp_path, initializer_range=0.05), prompt_of(45)
    ((_, scores, _),) = run(tmp_path, prompts=[prompt], **FP8)
    assert 0.001 < distance(model, prompt, scores) < 0.03


def test_a_wider_cache_ignores_the_scales(saved):
    (model, folder), prompt = saved, prompt_of(45)
    ((_, scores, _),) = run(folder, prompts=[prompt])
    assert distance(model, prompt, scores) < 1e-4


def test_the_same_bits_alone_in_any_chunks_and_through_a_restore_on_3_shards(saved):
    _, folder = saved
    expected = run(folder, **FP8)
    assert [run(folder, prompts=[prompt], step_tokens=7, **FP8)[0] for prompt in PROMPTS] == expected
    with Ranks(folder, 3, **FP8) as ranks:
        restored = results_through_restores(ranks)
    assert restored == [(output, [], logprobs) for output, _, logprobs in expected]
