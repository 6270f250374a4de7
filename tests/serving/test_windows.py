"""Sliding-window layers free their KV blocks, and no token or log-probability changes because of it."""

import os
import random
import signal
from types import SimpleNamespace

import pytest
import torch

from phalanx.bench.faults.streams import Streams, long_calls
from tests.commands import shard_address
from tests.shard.models.cases import rope, save_case

WINDOW, LONGEST, TOKENIZER_SIZE = 40, 640, 257
GEMMA = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"], "head_dim": 16}
SETTINGS = {"gemma3": GEMMA, "gpt_oss": rope("yarn", positions=1024, factor=32.0)}
# The tokens that a small cache could hold if every layer kept all of them.
SMALL_CACHE_TOKENS = {"gemma3": 240, "gpt_oss": 416}
FLAGS = "--dtype", "float32", "--max-model-len", LONGEST

CALLS = long_calls(4, shared=100, own=30, max_tokens=200)
LONG_CALL = long_calls(2, shared=0, own=LONGEST - 60, max_tokens=60, first=1)[1]
# With two tokens to choose from, a random model repeats itself, and some draft tokens are right and some wrong.
REPEATING_CALL = CALLS[1][0], CALLS[1][1] | {"logit_bias": {70: 100, 71: 100}}


def token_bytes(model):
    """The keys and values of one token in all layers, in float32."""
    return model.config.num_hidden_layers * 2 * model.config.num_key_value_heads * model.config.head_dim * 4


def run(server, *calls):
    with Streams(server, calls) as streams:
        return streams.finish()


def assert_undisturbed(served, streams):
    for stream in streams:
        assert stream.error is None
        assert stream.content == served.expected[repr(stream.call)].content


@pytest.fixture(scope="module", params=SETTINGS)
def served(request, shards, tmp_path_factory):
    """A model, and its answer to each call alone on one shard, with no prefix cache and no speculation."""
    folder = tmp_path_factory.mktemp(request.param)
    model, _ = save_case(folder, request.param, sliding_window=WINDOW, **SETTINGS[request.param])
    with shards.serving(folder, 1, *FLAGS, "--no-enable-prefix-caching", "--no-speculation") as server:
        expected = {repr(call): run(server, call)[0] for call in (*CALLS, LONG_CALL, REPEATING_CALL)}
    return SimpleNamespace(name=request.param, folder=folder, model=model, expected=expected)


def test_the_undisturbed_run_matches_transformers(served):
    for stream in served.expected.values():
        prompt, sampling = stream.call
        assert len(stream.token_ids) == sampling["max_tokens"]
        with torch.no_grad():
            logits = served.model(torch.tensor([prompt + stream.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits[:, :TOKENIZER_SIZE].log_softmax(-1)[range(len(logits)), stream.token_ids]
        torch.testing.assert_close(torch.tensor(stream.logprobs), expected, atol=5e-4, rtol=0)


def test_a_prefix_hit_and_speculation_change_nothing(shards, served):
    with shards.serving(served.folder, 2, *FLAGS) as server, server.client() as client:
        cached = []
        for prompt, sampling in (CALLS[0], CALLS[0], CALLS[1]):
            response, expected = client.generate(prompt, **sampling), served.expected[repr((prompt, sampling))]
            assert response.token_ids == expected.token_ids
            assert [entry.logprob for entry in response.logprobs] == expected.logprobs
            cached.append(response.usage.cached_tokens)
        # The whole prompt's full blocks, and then those of the part that the prompts share.
        assert cached == [0, 128, 96]

        before = server.status()["speculation"]
        assert_undisturbed(served, run(server, REPEATING_CALL))
        after = server.status()["speculation"]
    assert 0 < after["accepted_tokens"] - before["accepted_tokens"] < after["guessed_tokens"] - before["guessed_tokens"]


def test_a_small_cache_serves_a_context_that_fits_only_by_freeing_and_preemption_changes_nothing(shards, served):
    memory = SMALL_CACHE_TOKENS[served.name] * token_bytes(served.model)
    flags = "--kv-cache-memory-bytes", memory, "--max-num-batched-tokens", 32
    with shards.serving(served.folder, 1, *FLAGS, *flags) as server:
        assert_undisturbed(served, run(server, LONG_CALL))
        assert server.status()["preemptions"] == 0
        assert_undisturbed(served, run(server, *CALLS, REPEATING_CALL))
        status = server.status()
    assert status["preemptions"] > 0
    assert status["kv_blocks"]["used"] == 0


@pytest.mark.parametrize("served", ["gemma3", pytest.param("gpt_oss", marks=pytest.mark.large)], indirect=True)
def test_a_kill_and_a_shrink_change_nothing_and_nothing_is_prefilled_again(deployment, served):
    own = [deployment.shard() for _ in range(3)]
    # The long wait gives the killed rank to its new worker, so that only the SIGTERM shrinks the group.
    flags = "--min-shards", 2, "--shrink-after", 200
    server = deployment.scheduler(served.folder, list(map(shard_address, own)), *FLAGS, *flags)
    server.wait_serving()
    for pid, how, size in ((server.worker(1), signal.SIGKILL, 3), (own[0].pid, signal.SIGTERM, 2)):
        epoch = server.status()["epoch"]
        with Streams(server, [*CALLS, REPEATING_CALL], repeat=True) as streams:
            # By then the stream's windows have left its prompt, and have freed blocks that decodes wrote.
            server.wait_for(lambda: len(streams.all[0].token_ids) >= 2 * WINDOW, "two windows of tokens")
            os.kill(pid, how)
            resumed = server.logged(lifecycle="resume", epoch=epoch + 1)
            assert_undisturbed(served, streams.finish())
        assert resumed["recomputed_tokens"] == 0 < resumed["kept_tokens"]
        assert len(server.status()["shards"]) == size


def test_at_eight_times_its_window_gemma_3_holds_under_35_percent_of_the_bytes_of_all_layers(shards, tmp_path):
    window, memory = 512, 32 << 20
    model, _ = save_case(tmp_path, "gemma3", sliding_window=window, **GEMMA)
    prompt = random.Random(0).choices(range(256), k=8 * window)
    flags = "--dtype", "float32", "--kv-cache-memory-bytes", memory, "--max-model-len", 16 * window
    with (
        shards.serving(tmp_path, 1, *flags) as server,
        Streams(server, [(prompt, {"max_tokens": 8 * window, "seed": 0, "ignore_eos": True})]) as streams,
    ):
        streams.wait_for_tokens(4)
        blocks = server.status()["kv_blocks"]
    # The full layer alone takes a sixth. The sequence has grown since its prompt, which only makes the bound harder.
    assert 1 / 6 < memory * blocks["used"] / blocks["total"] / (len(prompt) * token_bytes(model)) < 0.35
