"""A small model of each recurrent mixer on CudaOps: its self-check, its tokens, and its bits on several ranks."""

import pytest
import torch

from phalanx.kernels.cuda.compiler import LAZY_SOURCES, CompileError
from tests.kernels.cuda.mixers import CONVOLUTIONS, SCANS
from tests.kernels.cuda.test_llama import VOCABULARY, check_generation, one_layer
from tests.kernels.cuda.test_self_check import plant_cuda
from tests.kernels.cuda.test_shard_counts import responses
from tests.shard.models.cases import FULL, LINEAR, save_case
from tests.shard.stand_ins import self_check

pytestmark = pytest.mark.gpu
_SHAPE = {
    "vocab_size": VOCABULARY,
    "eos_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_LAYERS = {
    "qwen3_5": {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 4, "linear_key_head_dim": 10},
    "nemotron_h": {"layers_block_type": [LINEAR, FULL, "moe"], "mamba_num_heads": 4, "n_groups": 1},
    "lfm2": {"layer_types": ["conv", FULL]},
}
each_mixer = pytest.mark.parametrize("case", _LAYERS)


def save(folder, case):
    return save_case(folder, case, num_hidden_layers=2, **_SHAPE, **_LAYERS[case])[0]


def failures(folder, make_ops, avoided=()):
    """Attention takes its safe path, because its trials would be most of the emulator's time."""
    ops = make_ops(torch.float16, avoided=[*avoided, "attention:decode", "attention:prefill"])
    return self_check(folder, ops, vocab_size=VOCABULARY)[1]


@each_mixer
def test_generation_matches_transformers(make_ops, tmp_path, monkeypatch, case):
    ops, model = make_ops(torch.float32), save(tmp_path, case)
    assert ops.graph_safe and ops.graph_safe_prefill
    check_generation(ops, tmp_path, model, monkeypatch, 2e-4)


@each_mixer
def test_three_ranks_give_the_bits_of_one(make_ops, tmp_path, case):
    save(tmp_path, case)
    one, three = (responses(tmp_path, lambda: make_ops(torch.float32, deterministic=True), size) for size in (1, 3))
    assert len({*one[1].logprobs[0].top_logprobs}) > 10
    assert three == one


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        ("qwen3_5", {"convolve", "delta_rule", "sigmoid_gate"}),
        ("nemotron_h", {"selective_scan", "norm_groups", "float_linear", "route_biased", "squared_relu"}),
        ("lfm2", {"gated_convolve"}),
    ],
    ids=_LAYERS,
)
def test_sound_kernels_pass_the_self_check_and_wrong_ones_are_replaced(make_ops, tmp_path, monkeypatch, case, wrong):
    save(tmp_path, case)
    assert failures(tmp_path, make_ops) == {}
    plant_cuda(monkeypatch, *wrong)
    assert failures(tmp_path, make_ops).keys() == wrong
    assert failures(tmp_path, make_ops, wrong) == {}
    for path in wrong:
        assert make_ops(torch.float16, avoided=[path]).graph_safe == (path not in (*CONVOLUTIONS, *SCANS))


def test_a_kernel_that_does_not_compile_affects_only_the_models_that_use_it(make_ops, tmp_path, monkeypatch):
    from phalanx.kernels.cuda import base as module

    def build(path, *rest, build=module.build_cubin):
        if path.stem in LAZY_SOURCES:
            raise CompileError("ptxas fatal")
        return build(path, *rest)

    monkeypatch.setattr(module, "build_cubin", build)
    one_layer("llama", hidden_size=32, intermediate_size=32).save_pretrained(tmp_path / "llama")
    assert failures(tmp_path / "llama", make_ops) == {}
    save(tmp_path, "lfm2")
    assert failures(tmp_path, make_ops) == {"gated_convolve": "CompileError: ptxas fatal"}
