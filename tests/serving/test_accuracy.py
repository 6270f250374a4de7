"""The real model against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.bench.faults.streams import Streams
from tests.commands import serving
from tests.models import REAL
from tests.serving.prompts import PROMPTS

NEW_TOKENS = 64


def run_all(server, **sampling):
    calls = [(prompt, {"max_tokens": NEW_TOKENS, "ignore_eos": True, **sampling}) for prompt in PROMPTS]
    with Streams(server, calls) as streams:
        return streams.finish()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL, padding_side="left")


@pytest.fixture(scope="module")
def greedy(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    outputs = []
    # The long prompts apart, to spare the padding.
    for prompts in (PROMPTS[:-2], PROMPTS[-2:]):
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        outputs += model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)[:, -NEW_TOKENS:].tolist()
    return outputs


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_float32_greedy_tokens_equal_transformers(greedy, tokenizer, shards):
    with serving(REAL, "-tp", shards, "--dtype", "float32") as server:
        assert [shard["kernels"] for shard in server.status()["shards"]] == ["cpu"] * shards
        streams = run_all(server, temperature=0)
    assert [stream.token_ids for stream in streams] == greedy
    texts = tokenizer.batch_decode(greedy, skip_special_tokens=True)
    assert [stream.text for stream in streams] == [text.rstrip("\ufffd") for text in texts]


def test_16_bit_logprobs_are_as_near_float32_as_those_of_transformers(tokenizer):
    with serving(REAL, "-tp", 2) as server:
        assert server.status()["dtype"] == "bfloat16"
        # bfloat16 in transformers is slow on processors without it.
        streams = run_all(server, temperature=1, seed=1, logprobs=0)[:8]

    def logprobs(dtype):
        model, rows = AutoModelForCausalLM.from_pretrained(REAL, dtype=dtype), []
        for stream in streams:
            ids = torch.tensor([tokenizer.encode(stream.call[0]) + stream.token_ids])
            with torch.no_grad():
                logits = model(ids[:, :-1], logits_to_keep=NEW_TOKENS).logits[0].float()
            rows.append(logits.log_softmax(-1).gather(1, ids[0, -NEW_TOKENS:, None]))
        return torch.cat(rows).flatten()

    exact = logprobs(torch.float32)
    theirs = (logprobs(torch.bfloat16) - exact).abs()
    ours = (torch.tensor([stream.logprobs for stream in streams]).flatten() - exact).abs()
    print(f"mean {ours.mean():.4f} against {theirs.mean():.4f}; largest {ours.max():.4f} against {theirs.max():.4f}")
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()
