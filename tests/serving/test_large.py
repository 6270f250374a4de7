"""Published weights of a billion parameters. Run them with `scripts/test -m large`."""

import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.bench.faults.streams import Streams
from tests.commands import shard_address

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "Name three rivers in Europe."]
TOKENS = 24


def greedy_calls(name):
    """Each call, with what transformers gives in float32."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    model.generation_config.eos_token_id = None
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        expected = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, len(prompt) :].tolist()
        yield (prompt, {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}), expected


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"])
def test_greedy_tokens_are_transformers_and_survive_a_kill_and_a_shrink(deployment, name):
    calls, expected = zip(*greedy_calls(name), strict=True)
    shards = [deployment.shard(), deployment.shard()]
    flags = "--dtype", "float32", "--min-shards", 1, "--shrink-after", 20, "--max-model-len", 1024
    server = deployment.scheduler(name, list(map(shard_address, shards)), *flags)
    server.wait_serving()

    def run(fault=lambda: None):
        with Streams(server, calls) as streams:
            streams.wait_for_tokens(3)
            fault()
            return streams.finish()

    undisturbed = run()
    assert [stream.token_ids for stream in undisturbed] == list(expected)
    worker = server.worker(1)
    for fault, size in ((lambda: os.kill(worker, signal.SIGKILL), 2), (shards[0].popen.kill, 1)):
        epoch = server.status()["epoch"]
        assert [stream.content for stream in run(fault)] == [stream.content for stream in undisturbed]
        status = server.status()
        assert (status["epoch"] > epoch, len(status["shards"]), status["fallbacks"]) == (True, size, {})
