"""A small random checkpoint of each family and feature, against transformers."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights.quantization.rounding import quantize
from tests.packing import save_packed
from tests.shard.models.cases import CASES, MIXTURES, ORIGINAL, save_case
from tests.shard.models.expected import assert_match, generated_logprobs, prompt_logprobs, prompt_of
from tests.shard.models.ranks import Ranks
from tests.simulation.model import tokens_of


def check(model, folder, sizes=(1, 2, 4), **options):
    """One sequence crosses the window and the original context as it decodes, and one starts past them.

    The ranks all-reduce. test_shard_counts.py shows that all-gathers give the very bits of one shard.
    """
    prompts, known = [prompt_of(ORIGINAL - 3), prompt_of(ORIGINAL + 21)], {}
    for size in sizes:
        with Ranks(folder, size, gathers=False, **options) as ranks:
            results = ranks.generate(prompts, 8, prompt_logprobs=20)
        for prompt, (sequence, logprobs) in zip(prompts, results, strict=True):
            output = sequence.output.tolist()
            if (key := tokens_of(sequence).tobytes()) not in known:
                known[key] = torch.cat([prompt_logprobs(model, prompt), generated_logprobs(model, prompt, output)])
            assert_match([*sequence.scores, *logprobs], tokens_of(sequence)[1:], known[key])


def round_output(model):
    """A new parameter, so that an embedding that was tied to it stays as it is."""
    model.lm_head.weight = torch.nn.Parameter(quantize(model.lm_head.weight.detach(), 8).dense(), requires_grad=False)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers_at_1_2_and_4_shards(tmp_path, case):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    check(model, tmp_path)


@pytest.mark.parametrize(
    ("case", "format", "options"),
    [
        ("qwen2-later-windows", "awq", {}),
        ("phi3-partial-longrope", "awq", {}),
        ("llama3", "gptq", {}),
        ("phi3-window", "gptq", {"shuffled": True}),
        ("qwen3", "gptq_v2", {"shuffled": True, "bits": 8}),
    ],
)
def test_a_packed_model_matches_its_dequantised_self(tmp_path, case, format, options):
    model, publish = save_case(source := tmp_path / "dense", case, intermediate_size=224)
    publish(source)
    dequantised = save_packed(source, tmp_path / "packed", format, 32, **options)
    assert not model.load_state_dict(dequantised, strict=False).unexpected_keys
    check(model, tmp_path / "packed")


def test_packed_interleaved_projections_match_their_dequantised_selves(tmp_path):
    # Rows are rounded one by one, so it does not matter whether they were interleaved first.
    model, publish = save_case(source := tmp_path / "dense", "internlm2", intermediate_size=224)
    model.load_state_dict(save_packed(source, tmp_path / "llama", "awq", 32))
    publish(source)
    save_packed(source, tmp_path / "packed", "awq", 32)
    check(model, tmp_path / "packed")


@pytest.mark.parametrize("case", ["qwen2-later-windows", "gpt2"])
def test_int8_matches_its_dequantised_self(tmp_path, case):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "initializer_range": 0.04, "num_hidden_layers": 1}
    sizes |= {"n_inner": 384} if case == "gpt2" else {"intermediate_size": 384, "num_key_value_heads": 2}
    model, publish = save_case(tmp_path, case, **sizes)
    publish(tmp_path)
    for name, matrix in model.state_dict().items():
        if ".0." in name and matrix.dim() == 2:
            matrix = matrix.T if case == "gpt2" else matrix
            matrix.copy_(quantize(matrix, 8).dense())
    round_output(model)
    check(model, tmp_path, quantization="int8")


def test_int8_rounds_what_a_packed_checkpoint_left_dense(tmp_path):
    model, publish = save_case(source := tmp_path / "dense", "llama3", intermediate_size=224)
    publish(source)
    model.load_state_dict(save_packed(source, tmp_path / "packed", "awq", 32), strict=False)
    round_output(model)
    check(model, tmp_path / "packed", sizes=(2,), quantization="int8")


@pytest.mark.parametrize("case", ["internlm2", "phi3-longrope"])
def test_rope_that_depends_on_length_does_not_depend_on_scheduling(tmp_path, case):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    # They share their first blocks, on both sides of the original context and at its edges.
    prompts = [prompt_of(length) for length in (50, 20, ORIGINAL, ORIGINAL + 1, 60, 50, ORIGINAL - 1)]

    def run(ranks, prompts, **options):
        return [(tokens_of(sequence), logprobs) for sequence, logprobs in ranks.generate(prompts, 18, **options)]

    alone = []
    for prompt in prompts:
        with Ranks(tmp_path, 1, step_tokens=64) as ranks:
            ((tokens, logprobs),) = run(ranks, [prompt])
        output = tokens[len(prompt) :].tolist()
        assert_match(logprobs, output, generated_logprobs(model, prompt, output))
        alone.append((tokens, logprobs))

    with Ranks(tmp_path, 1, step_tokens=13) as ranks:
        assert run(ranks, prompts) == alone
        again = ranks.generate(prompts, 18)
        assert [(tokens_of(sequence), logprobs) for sequence, logprobs in again] == alone
        assert all(sequence.cached_tokens for sequence, _ in again)
        assert run(ranks, prompts, fail_at=range(5, 200, 23)) == alone
    with Ranks(tmp_path, 1, num_blocks=8) as ranks:
        assert run(ranks, prompts) == alone
        assert ranks.engine.batcher.preemptions
        # As on another server, before and after the output has passed the switch.
        for prompt, (tokens, logprobs) in zip(prompts, alone, strict=True):
            for cut in (1, 17):
                resumed = tokens[len(prompt) :][:cut]
                assert run(ranks, [prompt], resumed=resumed) == [(tokens, logprobs[cut:])]


@pytest.mark.parametrize("case", MIXTURES)
def test_experts_as_transformers_5_holds_them_at_3_shards(tmp_path, case):
    model, _ = save_case(tmp_path, case)
    model.save_pretrained(tmp_path, save_original_format=False)
    check(model, tmp_path, (3,))


@pytest.mark.parametrize("case", ["granite", "olmo2", "gemma2", "gemma3", "qwen2_moe", "gpt_oss"])
def test_the_reference_ops_at_3_shards(tmp_path, case):
    new_ops = functools.partial(ReferenceOps, torch.device("cpu"), torch.float32)
    check(save_case(tmp_path, case)[0], tmp_path, (3,), new_ops=new_ops, transport=pb.TRANSPORT_GLOO)


@pytest.mark.parametrize("base", ["language_model.model.", "model.language_model."])
def test_the_text_of_a_gemma_3_with_an_image_side(tmp_path, base):
    model, _ = save_case(tmp_path, "gemma3")
    tensors = {
        name.replace("model.", base, 1): value for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(
        tensors | {"vision_tower.vision_model.post_layernorm.weight": torch.ones(3)}, tmp_path / "model.safetensors"
    )
    text = json.loads((tmp_path / "config.json").read_text())
    del text["rope_parameters"], text["layer_types"], text["architectures"]
    text |= {"rope_theta": 500, "rope_local_base_freq": 30, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text | {"sliding_window_pattern": 2}}))
    check(model, tmp_path, (2,))


@pytest.mark.parametrize(("format", "options"), [("awq", {}), ("gptq", {"shuffled": True})])
def test_packed_experts_match_their_dequantised_selves(tmp_path, format, options):
    save_case(source := tmp_path / "dense", "qwen3_moe", moe_intermediate_size=96, intermediate_size=224, num_experts=8)
    dequantised = save_packed(source, tmp_path / "packed", format, 32, **options)
    save_file(load_file(source / "model.safetensors") | dequantised, source / "model.safetensors", {"format": "pt"})
    check(AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager"), tmp_path / "packed", (1, 3))
