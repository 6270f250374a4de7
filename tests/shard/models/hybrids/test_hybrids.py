"""Models with recurrent layers, and Qwen's nested configs, against transformers and against one shard."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.recurrent import StateHeads
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.weights.checkpoint import Checkpoint
from tests.models import randomise_recurrent
from tests.shard.models.cases import DELTA_NET, DELTA_NET_EXPERTS, HYBRIDS, QWEN_EXPERTS, rope, save_case
from tests.shard.models.expected import assert_match, prompt_logprobs, prompt_of
from tests.shard.models.ranks import Ranks
from tests.shard.models.test_logits import check
from tests.shard.models.test_shard_counts import check as check_bits
from tests.shard.models.test_shard_counts import results
from tests.shard.stand_ins import self_check


def load(folder, rank=0, size=1, dtype=torch.float32):
    """As a worker does, rank 0 refuses a tensor that it has not read."""
    checkpoint = Checkpoint([folder / "model.safetensors"], lambda done, total: None)
    model = models.describe((folder / "config.json").read_text())
    decoder = Decoder(model, checkpoint, CpuOps(dtype, 1), rank, size, 64)
    if rank == 0:
        checkpoint.refuse_unread()
    return decoder


def bodies(decoder):
    return [sublayer.body for layer in decoder._layers for sublayer in layer]


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in (load_file(path) | tensors).items()}, path, {"format": "pt"})


@pytest.mark.parametrize("case", HYBRIDS)
def test_logprobs_match_transformers_also_with_more_shards_than_heads(tmp_path, case):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    add_tensors(tmp_path, {"mtp.layers.0.norm.weight": torch.ones(3)})
    load(tmp_path)
    check(model, tmp_path, (1, 2, 9 if case == "nemotron_h" else 7))


@pytest.mark.parametrize("case", HYBRIDS)
def test_no_bit_depends_on_the_shards_or_the_chunks(tmp_path, case):
    save_case(tmp_path, case)
    expected = results(tmp_path, 1, step_tokens=64)
    for size, step_tokens in ((2, 7), (3, 27), (5, 16), (9, 64)):
        assert results(tmp_path, size, step_tokens=step_tokens) == expected, size


@pytest.mark.parametrize("case", list(HYBRIDS)[:3])
def test_no_bit_depends_on_the_shards_in_bfloat16(tmp_path, case):
    save_case(tmp_path, case)
    check_bits(tmp_path, (5,), new_ops=lambda: CpuOps(torch.bfloat16, 1))


@pytest.mark.slow
@pytest.mark.parametrize("case", list(HYBRIDS)[:3])
def test_the_reference_ops(tmp_path, case):
    new_ops = functools.partial(ReferenceOps, torch.device("cpu"), torch.float32)
    check(save_case(tmp_path, case)[0], tmp_path, (3,), new_ops=new_ops, transport=pb.TRANSPORT_GLOO)


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5_moe", "nemotron_h", "granitemoehybrid"])
def test_tensors_as_transformers_5_holds_them(tmp_path, case):
    model, _ = save_case(tmp_path, case)
    model.save_pretrained(tmp_path, save_original_format=False)
    load(tmp_path)
    check(model, tmp_path, (3,))


def test_the_limits_of_mambas_step_apply_to_every_token(tmp_path):
    """transformers applies them only to prompts, so its reference here is one pass over the whole text."""
    model, _ = save_case(tmp_path, "granitemoehybrid", time_step_limit=(0.2, 0.5))
    with Ranks(tmp_path, 2) as ranks:
        ((sequence, logprobs),) = ranks.generate([prompt := prompt_of(9)], 12)
    output = sequence.output.tolist()
    assert_match(logprobs, output, prompt_logprobs(model, prompt + output)[len(prompt) - 1 :])


QWEN_VL = {"num_hidden_layers": 2, "head_dim": 32, **rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)}
NESTED = {
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET_EXPERTS,
    "qwen3_vl": QWEN_VL,
    # Its experts' last matrices are square, so only their first ones show which way they are stored.
    "qwen3_vl_moe": QWEN_VL | QWEN_EXPERTS | {"moe_intermediate_size": 96},
}


def save_nested(folder, model_type, **overrides):
    """A whole model, with a tower."""
    text = {"vocab_size": 400, "hidden_size": 96, "intermediate_size": 200, "initializer_range": 0.15}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 3} | NESTED[model_type] | overrides
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, text_config=json.loads(json.dumps(text)), vision_config=vision, tie_word_embeddings=False
    )
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    for name, values in model.state_dict().items():
        if "norm" in name:
            values.add_(torch.randn_like(values) * 0.2)
    randomise_recurrent(model)
    model.save_pretrained(folder, save_original_format=False)
    return model


@pytest.mark.parametrize("model_type", NESTED)
def test_the_text_of_a_model_with_a_tower(tmp_path, model_type):
    model = save_nested(tmp_path, model_type)
    assert load(tmp_path).model.deepstack_layers == int("vl" in model_type)
    check(model, tmp_path, (2,))


@pytest.mark.parametrize("width", [96, 48, 40])
def test_qwen3_vls_experts_as_they_were_published(tmp_path, width):
    """They are transposed. At these widths the last matrix is square, or the first, or neither."""
    save_nested(tmp_path, "qwen3_vl_moe", moe_intermediate_size=width)
    expected, tensors = results(tmp_path, 2), load_file(tmp_path / "model.safetensors")
    add_tensors(tmp_path, {name: value.mT.contiguous() for name, value in tensors.items() if ".experts." in name})
    assert results(tmp_path, 2) == expected


def test_what_decides_decays_and_experts_is_not_rounded_to_the_models_type(tmp_path):
    save_case(tmp_path, "nemotron_h")
    stored = load_file(tmp_path / "model.safetensors")
    mamba, experts, *_ = bodies(load(tmp_path, dtype=torch.bfloat16))
    kept = {
        "0.mixer.dt_bias": mamba.scan.step_biases,
        "0.mixer.D": mamba.scan.skips,
        "1.mixer.gate.weight": experts.routed.router.matrix,
        "1.mixer.gate.e_score_correction_bias": experts.routed.router.scoring.bias,
    }
    assert all(torch.equal(values, stored[f"backbone.layers.{name}"]) for name, values in kept.items())
    torch.testing.assert_close(mamba.scan.rates, stored["backbone.layers.0.mixer.A_log"].exp(), rtol=1e-6, atol=0)


def test_mambas_norm_costs_an_exchange_only_if_a_group_is_cut(tmp_path):
    save_case(tmp_path, "nemotron_h")
    # There are four groups of two heads.
    cuts = {size: {bodies(load(tmp_path, rank, size))[0].cuts_groups for rank in range(size)} for size in (2, 3, 4)}
    assert cuts == {2: {False}, 3: {True}, 4: {False}}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("qwen3_5", {"delta_rules": {(4, StateHeads(2, 2, 3, 32, 16))}, "gated_widths": {64}}),
        (
            "nemotron_h",
            {"scans": {(4, StateHeads(3, 3, 2, 32, 16))}, "biased_routers": {(8, 3, 4, 2)}, "up_widths": {16, 32, 64}},
        ),
        ("lfm2", {"short_convolutions": {(3, 32)}, "gated_widths": set()}),
    ],
)
def test_the_self_check_is_told_of_a_ranks_own_shapes(tmp_path, case, expected):
    save_case(tmp_path, case)
    runner, failed = self_check(tmp_path, CpuOps(torch.float32, 1), rank=1, size=3)
    subject = runner.decoder.subject(Specimens(), 257)
    assert ({name: getattr(subject, name) for name in expected}, failed) == (expected, {})
