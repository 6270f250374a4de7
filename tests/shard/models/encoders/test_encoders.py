"""Encoders against transformers, their configs, and their self-check."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from phalanx.errors import ConfigError
from phalanx.formats import sentence_model
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard import models
from phalanx.shard.device.self_check import check_kernels
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.shard.models.encoders.saved import (
    LONGEST,
    VOCABULARY,
    encode,
    expected_states,
    load_encoder,
    random_inputs,
    save_encoder,
)

LENGTHS = 1, LONGEST, 19
INPUTS = random_inputs(*LENGTHS)
BERT = {
    "model_type": "bert",
    "vocab_size": 9,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Its folder, and its hidden states for INPUTS."""
    folder = tmp_path_factory.mktemp("bert")
    return folder, expected_states(save_encoder(folder), INPUTS)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("BertForSequenceClassification", {}),
        ("BertForPreTraining", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("XLMRobertaModel", {"type_vocab_size": 1}),
        ("XLMRobertaForSequenceClassification", {"type_vocab_size": 1}),
        ("RobertaForMaskedLM", {}),
        ("CamembertModel", {"pad_token_id": 0}),
    ],
)
def test_each_family_matches_transformers(tmp_path, name, overrides):
    expected = expected_states(save_encoder(tmp_path, name, **overrides), INPUTS)
    for ops in (CpuOps(torch.float32, 2), ReferenceOps(torch.device("cpu"), torch.float32)):
        assert_close(encode(load_encoder(tmp_path, ops), INPUTS), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [(torch.float32, "", 3e-5), (torch.bfloat16, "", 0.15), (torch.float32, "int8", 0.15)],
)
def test_no_bit_depends_on_the_batch_the_rank_or_the_rows_asked_for(bert, dtype, quantization, tolerance):
    folder, expected = bert
    scheme = read_scheme({}, quantization)
    together = encode(load_encoder(folder, CpuOps(dtype, 3), scheme=scheme), INPUTS)
    assert_close(together, expected, atol=tolerance, rtol=0)
    other = load_encoder(folder, CpuOps(dtype, 1), rank=2, size=3, scheme=scheme)
    assert torch.equal(torch.cat([encode(other, [each]) for each in INPUTS]), together)
    assert torch.equal(encode(other, INPUTS, first_rows=True), together[[0, 1, 1 + LONGEST]])


def test_a_step_of_a_known_shape_replays_with_its_own_inputs(bert):
    encoder = load_encoder(bert[0], CpuOps(torch.float32, 1))
    forwards = encode(encoder, INPUTS).split(LENGTHS)
    encoder.ops.capture = None
    assert torch.equal(encode(encoder, INPUTS[::-1]), torch.cat(forwards[::-1]))


def rewritten(source, folder, change):
    (folder / "config.json").write_text((source / "config.json").read_text())
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_tensorflows_names_are_read(bert, tmp_path):
    def rename(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    folder = rewritten(bert[0], tmp_path, lambda tensors: {rename(name): each for name, each in tensors.items()})
    assert_close(encode(load_encoder(folder, CpuOps(torch.float32, 1)), INPUTS), bert[1], atol=3e-5, rtol=0)


def test_a_tensor_of_another_design_and_a_length_past_the_positions_are_refused(bert, tmp_path):
    stray = {"encoder.layer.0.attention.self.distance_embedding.weight": torch.ones(2)}
    with pytest.raises(ConfigError, match="distance_embedding"):
        load_encoder(rewritten(bert[0], tmp_path, lambda tensors: tensors | stray), CpuOps(torch.float32, 1))
    with pytest.raises(ConfigError, match=f"positions for {LONGEST} tokens"):
        load_encoder(bert[0], CpuOps(torch.float32, 1), LONGEST + 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"is_decoder": True}, "sets is_decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification is not supported"),
        ({"num_attention_heads": 3}, "among 3 heads"),
        ({"hidden_size": 1024}, "at most 256"),
        ({"type_vocab_size": 0}, "0 for its token types"),
        ({"model_type": "roberta", "max_position_embeddings": 2}, "0 for its positions"),
        ({"model_type": "roberta", "pad_token_id": "one"}, "value of the wrong kind"),
        ({"model_type": "mpnet"}, "'mpnet' is not supported for embeddings or scores"),
    ],
)
def test_a_config_that_changes_the_maths_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        models.describe(json.dumps(BERT | settings), pools=True)


def test_the_scheduler_knows_the_same_encoders():
    assert set(sentence_model.ENCODERS) == set(models.ENCODERS)


@pytest.mark.parametrize("name", ["Qwen3Model", "Qwen3ForSequenceClassification"])
def test_a_decoder_with_no_output_matrix_can_only_pool(name):
    config = json.dumps(BERT | {"model_type": "qwen3", "architectures": [name], "max_position_embeddings": 64})
    assert models.describe(config, pools=True).tied_embeddings
    with pytest.raises(ConfigError, match=f"{name} is not supported"):
        models.describe(config)
    with pytest.raises(ConfigError, match="drop --model-impl"):
        models.describe(config, "transformers", pools=True)


@pytest.mark.parametrize(
    ("path", "index", "wrong"),
    [("encoder_attention", 3, 1), ("exact_gelu", 1, 1), ("pool_rows", 4, 0)],
    ids=["drops long sequences' queries", "stops after a token", "always adds"],
)
def test_the_self_check_finds_a_wrong_kernel_and_its_safe_path_serves(bert, path, index, wrong):
    def load(avoided):
        ops = CpuOps(torch.float32, 1, avoided=avoided)
        call = ops.stream.call

        def planted(name, *arguments):
            if name == path:
                arguments = *arguments[:index], wrong, *arguments[index + 1 :]
            if name == path != "pool_rows":
                # Fresh memory may hold the right results of an earlier trial.
                arguments[-1].fill_(9)
            call(name, *arguments)

        ops.stream.call = planted
        encoder = load_encoder(bert[0], ops, specimens=(specimens := Specimens()))
        return encoder, list(check_kernels(ops, encoder.subject(specimens, VOCABULARY), lambda _: None))

    assert load(())[1] == [path]
    encoder, failed = load({path})
    assert failed == []
    assert_close(encode(encoder, INPUTS), bert[1], atol=3e-5, rtol=0)
