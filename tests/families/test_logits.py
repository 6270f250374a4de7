"""A small random checkpoint of each family and feature, against transformers."""

import pytest
import torch

from phalanx.shard.quantization.rounding import quantize
from tests.families import checkpoints
from tests.families.expected import assert_match, generated_logprobs, prompt_logprobs, prompt_of
from tests.families.ranks import Ranks
from tests.models import save_tiny
from tests.packing import save_packed

ORIGINAL = 32
WINDOW = {"sliding_window": 19}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True}


def rope(kind, positions=128, **settings):
    if kind in ("llama3", "yarn", "longrope"):
        settings["original_max_position_embeddings"] = ORIGINAL
    return {
        "rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **settings},
        "max_position_embeddings": positions,
    }


def longrope(pairs=8, **settings):
    factors = {"short_factor": [1 + n / 10 for n in range(pairs)], "long_factor": [1.5 + n for n in range(pairs)]}
    return rope("longrope", **factors, **settings) | {"original_max_position_embeddings": ORIGINAL}


DYNAMIC = rope("dynamic", ORIGINAL, factor=3.0)
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 6, **rope("linear", 32, factor=4.0)}, checkpoints.as_transformers_4),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)},
        None,
    ),
    "llama-dynamic-biases": ("llama", {"attention_bias": True, "mlp_bias": True, **DYNAMIC}, None),
    "mistral": ("mistral", {"head_dim": 24, **WINDOW}, checkpoints.as_transformers_4),
    "mistral-layer-types": (
        "ministral",
        {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], **WINDOW},
        checkpoints.as_mistral,
    ),
    "qwen2-unused-window-yarn": (
        "qwen2",
        rope("yarn", factor=4.0),
        lambda folder: (
            checkpoints.as_transformers_4(folder),
            checkpoints.edit_config(folder, max_window_layers=0, **WINDOW),
        ),
    ),
    "qwen2-later-windows": ("qwen2", {"max_window_layers": 1, **QWEN_WINDOW}, checkpoints.as_transformers_4),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "attention_bias": True,
            "layer_types": ["sliding_attention", "full_attention"],
            **QWEN_WINDOW,
            **rope("yarn", factor=4.0, beta_fast=3.0, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5),
        },
        None,
    ),
    "phi3-window": ("phi3", WINDOW, None),
    "phi3-longrope": ("phi3", longrope(), checkpoints.as_first_phi3),
    "phi3-partial-longrope": ("phi3", longrope(6, partial_rotary_factor=0.75), None),
    "internlm2": ("llama", DYNAMIC, checkpoints.as_internlm2),
    "internlm2-biases": ("llama", {"attention_bias": True}, checkpoints.as_internlm2),
    "gpt2": ("gpt2", {}, checkpoints.without_prefix),
    "gpt2-options": (
        "gpt2",
        {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        None,
    ),
}


def save(folder, case, **overrides):
    model_type, settings, publish = CASES[case]
    model = save_tiny(folder, model_type, **settings | {"num_hidden_layers": 2} | overrides)
    return model, publish or (lambda folder: None)


def check(model, folder, sizes=(1, 2, 4), **options):
    """One sequence crosses the window and the original context as it decodes, and one starts past them."""
    prompts, known = [prompt_of(ORIGINAL - 3), prompt_of(ORIGINAL + 21)], {}
    for size in sizes:
        with Ranks(folder, size, **options) as ranks:
            results = ranks.generate(prompts, 8, prompt_logprobs=20)
        for prompt, (sequence, logprobs) in zip(prompts, results, strict=True):
            output = sequence.tokens[len(prompt) :].tolist()
            if (key := sequence.tokens.tobytes()) not in known:
                known[key] = torch.cat([prompt_logprobs(model, prompt), generated_logprobs(model, prompt, output)])
            assert_match([*sequence.scores, *logprobs], sequence.tokens[1:], known[key])


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers_at_1_2_and_4_shards(tmp_path, case):
    model, publish = save(tmp_path, case)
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
    model, publish = save(source := tmp_path / "dense", case, intermediate_size=224)
    publish(source)
    dequantised = save_packed(source, tmp_path / "packed", format, 32, **options)
    assert not model.load_state_dict(dequantised, strict=False).unexpected_keys
    check(model, tmp_path / "packed")


def test_packed_interleaved_projections_match_their_dequantised_selves(tmp_path):
    # Rows are rounded one by one, so it does not matter whether they were interleaved first.
    model, publish = save(source := tmp_path / "dense", "internlm2", intermediate_size=224)
    model.load_state_dict(save_packed(source, tmp_path / "llama", "awq", 32))
    publish(source)
    save_packed(source, tmp_path / "packed", "awq", 32)
    check(model, tmp_path / "packed")


@pytest.mark.parametrize("case", ["qwen2-later-windows", "gpt2"])
def test_int8_matches_its_dequantised_self(tmp_path, case):
    """Every rank's share of every matrix here is whole groups of 128, so the rounding is that of the whole matrix."""
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "initializer_range": 0.04, "num_hidden_layers": 1}
    sizes |= {"n_inner": 512} if case == "gpt2" else {"intermediate_size": 512, "num_key_value_heads": 2}
    model, publish = save(tmp_path, case, **sizes)
    publish(tmp_path)
    for name, matrix in model.state_dict().items():
        if ".0." in name and matrix.dim() == 2:
            matrix = matrix.T if case == "gpt2" else matrix
            matrix.copy_(quantize(matrix, 8).dense())
    check(model, tmp_path, quantization="int8")


@pytest.mark.parametrize("case", ["internlm2", "phi3-longrope"])
def test_rope_that_depends_on_length_does_not_depend_on_scheduling(tmp_path, case):
    model, publish = save(tmp_path, case)
    publish(tmp_path)
    # They share their first blocks, on both sides of the original context and at its edges.
    prompts = [prompt_of(length) for length in (50, 20, ORIGINAL, ORIGINAL + 1, 60, 50, ORIGINAL - 1)]

    def run(ranks, prompts, **options):
        return [(sequence.tokens, logprobs) for sequence, logprobs in ranks.generate(prompts, 18, **options)]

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
        assert [(sequence.tokens, logprobs) for sequence, logprobs in again] == alone
        assert all(sequence.cached_tokens for sequence, _ in again)
        assert run(ranks, prompts, fail_at=range(5, 200, 23)) == alone
    with Ranks(tmp_path, 1, num_blocks=8) as ranks:
        assert run(ranks, prompts) == alone
        assert ranks.engine.batcher.preemptions
