"""Models through real servers. tests/shard/models has every family and feature, in one process."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.bench.faults.streams import Streams, varied_calls
from tests.models import GPT2, LARGER, save_tiny, save_tiny_llama
from tests.packing import save_packed
from tests.shard.models.cases import ORIGINAL, save_case
from tests.shard.models.expected import generated_logprobs

TOKENIZER_SIZE = 257
PROMPT = [(7 * n) % 256 for n in range(70)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("count", "flags", "features"),
    [
        (4, [], {"attention_bias": True, "mlp_bias": True, "max_shard_size": "200KB", "head_dim": 24}),
        (3, [], {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}),
        (
            2,
            ["--kernels", "reference"],
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        ),
        (1, ["--kernels", "reference"], {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    ],
    ids=["more-shards-than-kv-heads", "more-shards-than-heads", "gloo", "alone"],
)
def test_logprobs_match_transformers(shards, tmp_path, count, flags, features):
    model = save_tiny_llama(tmp_path, **features)
    with (
        shards.serving(tmp_path, count, "--dtype", "float32", "--max-num-batched-tokens", 48, *flags) as server,
        server.client() as client,
    ):
        response = client.generate(PROMPT, max_tokens=40, temperature=50, seed=0, logprobs=0, ignore_eos=True)
        penalised = client.generate(PROMPT, max_tokens=20, temperature=0, repetition_penalty=1.7, ignore_eos=True)
        assert server.complaints() == []

    # The embedding has 400 rows, and at this temperature every one that may be drawn is as likely as any other.
    assert max(response.token_ids) < TOKENIZER_SIZE
    ids = torch.tensor([PROMPT + list(response.token_ids)])
    with torch.no_grad():
        expected = model(ids).logits[0, len(PROMPT) - 1 : -1, :TOKENIZER_SIZE].log_softmax(-1)
    ours = torch.tensor([entry.logprob for entry in response.logprobs])
    torch.testing.assert_close(ours, expected.gather(1, ids[0, len(PROMPT) :, None])[:, 0], atol=5e-4, rtol=0)

    model.generation_config.eos_token_id = None
    options = {"repetition_penalty": 1.7, "suppress_tokens": list(range(TOKENIZER_SIZE, 400))}
    theirs = model.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, **options)
    assert penalised.token_ids == theirs[0, len(PROMPT) :].tolist()


def assert_generates_like(model, client, prompt):
    response = client.generate(prompt, max_tokens=12, temperature=1, seed=0, logprobs=0, ignore_eos=True)
    expected = generated_logprobs(model, prompt, list(response.token_ids), TOKENIZER_SIZE)
    ours = torch.tensor([entry.logprob for entry in response.logprobs])
    torch.testing.assert_close(ours, expected[range(12), list(response.token_ids)], atol=5e-4, rtol=0)
    return response.usage.cached_tokens


@pytest.mark.parametrize(("case", "shared_when_long"), [("internlm2", 0), ("phi3-longrope", 48)])
def test_the_prefix_cache_keeps_short_and_long_rope_apart(shards, tmp_path, case, shared_when_long):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    with shards.serving(tmp_path, 2, "--dtype", "float32") as server, server.client() as client:
        cached = [assert_generates_like(model, client, PROMPT[:length]) for length in (50, 60, 60, 18, ORIGINAL - 4)]
    assert cached == [0, shared_when_long, 48, 0, 16]


def test_an_awq_model_matches_its_dequantised_self(shards, tmp_path):
    model, _ = save_case(tmp_path / "dense", "qwen2-later-windows", intermediate_size=224)
    model.load_state_dict(save_packed(tmp_path / "dense", tmp_path / "awq", "awq", 32))
    with shards.serving(tmp_path / "awq", 2, "--dtype", "float32") as server, server.client() as client:
        assert_generates_like(model, client, PROMPT)


@pytest.mark.parametrize(("name", "count"), [(GPT2, 2), pytest.param(LARGER, 3, marks=pytest.mark.large)])
def test_greedy_tokens_of_real_weights_equal_transformers(shards, name, count):
    prompts = ["The capital of France is", "def fibonacci(n):", "In 1969, people first walked on"]
    with shards.serving(name, count, "--dtype", "float32") as server, server.client() as client:
        responses = [client.generate(p, max_tokens=16, temperature=0, logprobs=0, ignore_eos=True) for p in prompts]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    for prompt, response in zip(prompts, responses, strict=True):
        with torch.no_grad():
            ids = torch.tensor([[*tokenizer.encode(prompt), *response.token_ids[:-1]]])
            expected = model(ids, logits_to_keep=16).logits[0].log_softmax(-1).max(-1)
        assert response.token_ids == expected.indices.tolist()
        assert response.text == tokenizer.decode(expected.indices, skip_special_tokens=True)
        assert [entry.logprob for entry in response.logprobs] == pytest.approx(expected.values.tolist(), abs=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granitemoe", "cohere"])
def test_experts_and_a_model_that_runs_through_transformers_survive_a_kill(deployment, tmp_path, model_type):
    save_tiny(tmp_path, model_type, num_hidden_layers=2, pad_token_id=None)
    server, calls = deployment.serve(tmp_path, "-tp", 2), varied_calls(1, 30)
    status, is_foreign = server.wait_serving(), model_type == "cohere"
    assert (status["fallbacks"], status["speculation"]["enabled"]) == ({}, not is_foreign)
    assert ["runs through transformers" in line["event"] for line in server.complaints()] == [True] * is_foreign
    with Streams(server, calls) as streams:
        (expected,) = streams.finish()
    deployment.inject("kill", 1, at="decode")
    with Streams(server, calls) as streams:
        assert streams.finish()[0].token_ids == expected.token_ids
    assert server.status()["epoch"] == 2
