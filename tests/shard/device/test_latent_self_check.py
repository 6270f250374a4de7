"""The self-check's trials of latent attention and of FP8 caches, on right kernels and on planted wrong ones."""

from dataclasses import replace

import pytest
import torch

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import Stream
from phalanx.kernels.latent import IndexerShape, LatentShape
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.self_check import check_kernels
from tests.shard.models.cases import save_case
from tests.shard.stand_ins import greedy_step, self_check

LATENT_PATHS = {"rotate", "head_linear", "store_vectors", "select_slots", "latent_attention"}
BARE = Subject(Specimens(), 32, 1e-6, False, ("silu_gate", ()), vocab_size=50)
TINY = replace(
    BARE,
    latents=frozenset({LatentShape(3, 10, 6, 20, 12, True)}),
    indexers=frozenset({IndexerShape(3, 14, 6, 24)}),
    heads=frozenset({(2, 1, 16)}),
    scale=0.25,
    windows=frozenset({0}),
    routers=frozenset({(6, 2, "all")}),
    scales_choices=True,
)


def failures(ops, subject):
    return list(check_kernels(ops, subject, lambda _: None))


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_right_kernels_pass(dtype, fp8_cache):
    assert failures(CpuOps(dtype, 2, fp8_cache=fp8_cache), TINY) == []


@pytest.mark.slow
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_right_kernels_pass_at_published_sizes(fp8_cache):
    """A rank of DeepSeek-V3.2, and Gemma 4's heads, whose scores are not scaled."""
    subject = replace(
        TINY,
        latents=frozenset({LatentShape(16, 128, 64, 512, 128, True, 1536)}),
        indexers=frozenset({IndexerShape(64, 128, 64, 2048)}),
        heads=frozenset({(2, 1, 256), (8, 1, 512)}),
        scale=1,
    )
    assert failures(CpuOps(torch.bfloat16, 2, fp8_cache=fp8_cache), subject) == []


def changed(index, change):
    return lambda arguments: [*arguments[:index], change(arguments[index]), *arguments[index + 1 :]]


@pytest.mark.parametrize(
    ("path", "kernel", "fault"),
    [
        pytest.param("rotate", "rotate", changed(6, torch.zeros_like), id="ignores positions"),
        pytest.param("head_linear", "head_linear", changed(3, lambda data: data.roll(32)), id="shifts weights"),
        pytest.param("store_vectors", "store_vectors_fp8", changed(5, lambda _: 1.0), id="stores unscaled"),
        pytest.param("select_slots", "select_slots_fp8", changed(1, torch.abs), id="drops the weights' signs"),
        pytest.param("latent_attention", "latent_attention_fp8", changed(5, lambda _: 1.0), id="reads unscaled"),
        pytest.param("latent_attention", "latent_attention_fp8", changed(11, lambda _: None), id="never selects"),
        pytest.param("scale_choices", "scale_choices", changed(2, torch.ones_like), id="scales nothing"),
        pytest.param("attention", "attention_fp8", changed(7, lambda _: 1.0), id="ignores the key scale"),
        pytest.param("attention", "copy_in_fp8", changed(4, lambda stride: stride - 256), id="ignores the stride"),
    ],
)
def test_a_wrong_kernel_is_caught_and_its_safe_path_passes(path, kernel, fault):
    def planted(avoided):
        ops = CpuOps(torch.bfloat16, 1, avoided=avoided, fp8_cache=True)
        call = ops.stream.call
        ops.stream.call = lambda name, *arguments, **options: call(
            name, *(fault(arguments) if name == kernel else arguments), **options
        )
        return ops

    assert failures(planted(()), TINY) == [path]
    assert failures(planted({path}), TINY) == []


def logprobs(runner):
    runner.join(Group(), 4 * (groups := runner.decoder.cache_plan.groups))
    steps = ([range(30), [5]], [30, 1]), ([[7], [8]], [31, 2])
    responses = [runner.launch(greedy_step(*step, [[0, 1], [2]], groups=groups)).wait() for step in steps]
    return [entry.logprob for response in responses for entry in response.logprobs]


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_every_kernel_of_a_sparse_model_is_tried_and_the_safe_paths_serve_it(tmp_path, monkeypatch, fp8_cache):
    save_case(tmp_path, "deepseek_v32")
    called, call = set(), Stream.call

    def noted(stream, name, *arguments, **options):
        called.add(name.removesuffix("_fp8"))
        call(stream, name, *arguments, **options)

    monkeypatch.setattr(Stream, "call", noted)
    runner, failed = self_check(tmp_path, CpuOps(torch.float32, 1, fp8_cache=fp8_cache))
    tried = called.copy()
    called.clear()
    expected = logprobs(runner)
    assert failed == {} and len(expected) == 4
    assert LATENT_PATHS <= called <= tried

    called.clear()
    runner, failed = self_check(tmp_path, CpuOps(torch.float32, 1, avoided=LATENT_PATHS, fp8_cache=fp8_cache))
    assert failed == {}
    assert logprobs(runner) == pytest.approx(expected, abs=1e-4)
    assert not called & LATENT_PATHS
