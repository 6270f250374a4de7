"""The real model against transformers."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.bench.faults.streams import Streams
from tests.models import REAL
from tests.serving.prompts import PROMPTS

NEW_TOKENS = 64


def run_all(server, prompts=PROMPTS, **sampling):
    calls = [(prompt, {"max_tokens": NEW_TOKENS, "ignore_eos": True, **sampling}) for prompt in prompts]
    with Streams(server, calls) as streams:
        return streams.finish()


@torch.no_grad()
def logits_for(model, tokenizer, prompt, token_ids):
    ids = torch.tensor([[*tokenizer.encode(prompt), *token_ids[:-1]]])
    return model(ids, logits_to_keep=NEW_TOKENS).logits[0].float()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL)


@pytest.fixture(scope="module")
def greedy(tokenizer):
    """The likeliest token at each position, given ours before it: one pass, where `generate` would take 64."""
    model = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)

    @functools.cache
    def likeliest(prompt, *token_ids):
        return logits_for(model, tokenizer, prompt, token_ids).argmax(-1).tolist()

    return lambda stream: likeliest(stream.call[0], *stream.token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, *(pytest.param(count, marks=pytest.mark.large) for count in (1, 3))])
def test_float32_greedy_tokens_equal_transformers(shards, greedy, tokenizer, count):
    with shards.serving(REAL, count, "--dtype", "float32") as server:
        assert [shard["kernels"] for shard in server.status()["shards"]] == ["cpu"] * count
        streams = run_all(server, temperature=0)
    assert [len(stream.token_ids) for stream in streams] == [NEW_TOKENS] * len(PROMPTS)
    expected = list(map(greedy, streams))
    assert [stream.token_ids for stream in streams] == expected
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert [stream.text for stream in streams] == [text.rstrip("\ufffd") for text in texts]


@pytest.mark.slow
def test_16_bit_logprobs_are_as_near_float32_as_those_of_transformers(shards, tokenizer):
    with shards.serving(REAL, 2) as server:
        assert server.status()["dtype"] == "bfloat16"
        # bfloat16 in transformers is slow on processors without it.
        streams = run_all(server, PROMPTS[:8], temperature=1, seed=1, logprobs=0)

    def logprobs(dtype):
        model, rows = AutoModelForCausalLM.from_pretrained(REAL, dtype=dtype), []
        for stream in streams:
            logits = logits_for(model, tokenizer, stream.call[0], stream.token_ids)
            rows.append(logits.log_softmax(-1).gather(1, torch.tensor(stream.token_ids)[:, None]))
        return torch.cat(rows).flatten()

    exact = logprobs(torch.float32)
    theirs = (logprobs(torch.bfloat16) - exact).abs()
    ours = (torch.tensor([stream.logprobs for stream in streams]).flatten() - exact).abs()
    print(f"mean {ours.mean():.4f} against {theirs.mean():.4f}; largest {ours.max():.4f} against {theirs.max():.4f}")
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()
