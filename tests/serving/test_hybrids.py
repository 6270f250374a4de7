"""With each recurrent mixer, tokens and log-probabilities are bit for bit those of one undisturbed shard."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from phalanx.bench.faults.streams import Streams, long_calls
from tests.shard.models.cases import save_case

SLOW = pytest.mark.slow
TOKENIZER_SIZE, LONGEST = 257, 1024
FLAGS = "--dtype", "float32", "--max-model-len", LONGEST
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"

# The prompts share their first 256 tokens, after which a state is saved.
CALLS = long_calls(4, shared=270, own=30, max_tokens=24)
PROMPT, SAMPLING = CALLS[1]
SCORING = PROMPT, SAMPLING | {"prompt_logprobs": 2, "max_tokens": 2}
SEVERAL = PROMPT, SAMPLING | {"n": 3}
# With two tokens to choose from, a random model repeats itself, and some draft tokens are right and some wrong.
REPEATING = PROMPT, SAMPLING | {"logit_bias": {70: 100, 71: 100}, "max_tokens": 220}
CONSTRAINED = PROMPT[:40], {"regex": "(ab|ba){30}", "seed": 5, "temperature": 1, "logprobs": 1, "max_tokens": 70}
EVERY_KIND = [*CALLS, SCORING, SEVERAL, REPEATING, CONSTRAINED]
GROWING = long_calls(2, shared=0, own=40, max_tokens=260, first=1)
QUESTION = [{"role": "user", "content": "Tell me about the lighthouse, its keeper and the ships. " * 6}]
NEXT_TURN = (
    [*QUESTION, {"role": "assistant", "content": "It is white."}, {"role": "user", "content": "Go on."}],
    SAMPLING,
)


def generate(server, *calls):
    """The calls run at once. Each completion is given as all that must not depend on how it ran."""
    with server.client() as client, ThreadPoolExecutor(len(calls)) as threads:
        responses = threads.map(lambda call: client.generate(call[0], **call[1]), calls)
        return [list(map(content, [response, *response.others])) for response in responses]


def content(response):
    return list(response.token_ids), list(response.logprobs), list(response.prompt_logprobs), response.finish_reason


def assert_undisturbed(served, server, *calls):
    assert generate(server, *calls) == [served.expected(call) for call in calls]


def assert_streams_undisturbed(expected, streams):
    for stream in streams:
        ((token_ids, logprobs, _, finish_reason),) = expected(stream.call)
        assert (stream.error, stream.finish_reason) == (None, finish_reason)
        assert (stream.token_ids, stream.logprobs) == (token_ids, [entry.logprob for entry in logprobs])


@pytest.fixture(
    scope="module",
    params=["qwen3_5", *(pytest.param(family, marks=pytest.mark.large) for family in ("nemotron_h", "lfm2"))],
)
def served(request, shards, tmp_path_factory):
    """A model, and its answer to each call alone on one shard, with no prefix cache and no speculation."""
    folder = tmp_path_factory.mktemp(request.param)
    model, publish = save_case(folder, request.param)
    publish(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    calls = *EVERY_KIND, *GROWING, NEXT_TURN
    with shards.serving(folder, 1, *FLAGS, "--no-enable-prefix-caching", "--no-speculation") as server:
        expected = {repr(call): generate(server, call)[0] for call in calls}
    return SimpleNamespace(folder=folder, model=model, expected=lambda call: expected[repr(call)])


def test_the_undisturbed_run_matches_transformers(served):
    (token_ids, logprobs, _, _), (_, _, scores, _) = served.expected(REPEATING)[0], served.expected(SCORING)[0]
    text = PROMPT + token_ids
    with torch.no_grad():
        logits = served.model(torch.tensor([text])).logits[0, :-1, :TOKENIZER_SIZE]
    expected = logits.log_softmax(-1)[range(len(logits)), text[1:]]
    torch.testing.assert_close(torch.tensor([each.logprob for each in scores + logprobs]), expected, atol=1e-3, rtol=0)


def test_prefix_hits_guesses_and_every_kind_of_request_on_two_shards(shards, served):
    with shards.serving(served.folder, 2, *FLAGS) as server, server.client() as client:

        def cached_tokens(call):
            response = client.generate(call[0], **call[1])
            assert [content(response)] == served.expected(call)
            return response.usage.cached_tokens

        # The state at the prompt's last block boundary, and then the one in the part that the prompts share.
        assert list(map(cached_tokens, (CALLS[0], CALLS[0], CALLS[1]))) == [0, 288, 256]

        first_turn = client.generate(QUESTION, **SAMPLING).usage.prompt_tokens
        assert cached_tokens(NEXT_TURN) >= first_turn - 16 > 256

        for call in REPEATING, CONSTRAINED:
            before = server.status()["speculation"]
            assert_undisturbed(served, server, call)
            new = {name: count - before[name] for name, count in server.status()["speculation"].items()}
            assert 0 < new["accepted_tokens"] < new["guessed_tokens"]
        assert_undisturbed(served, server, *EVERY_KIND)

        status = server.status()
        assert status["states"]["used"] == 0 < status["states"]["cached"] < status["states"]["total"]
        assert 0 < status["kv_mirror_states"]["used"] < status["kv_mirror_states"]["total"]
        with Streams(server, GROWING, repeat=True):
            server.wait_status(lambda status: status["states"]["used"], "a state in use", 60)


def test_preemption_in_short_chunks(shards, served):
    flags = "--max-model-len", 560, "--num-gpu-blocks-override", 36, "--max-num-batched-tokens", 7
    with shards.serving(served.folder, 1, *FLAGS, *flags) as server:
        assert_undisturbed(served, server, *GROWING, REPEATING)
        status = server.status()
    assert status["preemptions"] > 0
    assert status["kv_blocks"]["used"] == status["states"]["used"] == 0


@SLOW
@pytest.mark.parametrize(("size", "chunk", "calls"), [(5, 100, EVERY_KIND), (1, 1, [SCORING])], ids=["5", "1"])
def test_any_shard_count_and_chunk_size(shards, served, size, chunk, calls):
    with shards.serving(served.folder, size, *FLAGS, "--max-num-batched-tokens", chunk) as server:
        assert_undisturbed(served, server, *calls)
        assert len(server.status()["shards"]) == size


@SLOW
def test_three_shards_a_kill_that_shrinks_the_group_and_its_growth_back(shards, served):
    flags = "--min-shards", 2, "--shrink-after", 0, "--max-num-batched-tokens", 37
    with shards.serving(served.folder, 3, *FLAGS, *flags) as server:
        assert_undisturbed(served, server, SCORING, SEVERAL, CONSTRAINED)
        worker = server.worker(0)
        with Streams(server, [*GROWING, REPEATING], repeat=True) as streams:
            server.wait_for(lambda: len(streams.all[0].token_ids) >= 200, "a state that decodes have saved")
            os.kill(worker, signal.SIGKILL)
            shrunk, grown = (server.logged(lifecycle="resume", epoch=epoch) for epoch in (2, 3))
            assert_streams_undisturbed(served.expected, streams.finish())
        timeline = server.status()["timeline"]
    sizes = [(entry["event"], entry["shards"]) for entry in timeline if "shards" in entry]
    assert sizes == [("shrunk", 2), ("changed", 3)]
    assert (shrunk["planned"], grown["planned"]) == (False, True)
    assert grown["recomputed_tokens"] == 0 < min(shrunk["kept_tokens"], grown["kept_tokens"])


@SLOW
@pytest.mark.parametrize("served", ["qwen3_5"], indirect=True)
def test_a_kill_with_8000_tokens_in_flight_computes_at_most_256_again_for_each_stream(shards, served):
    distinct = long_calls(4, shared=0, own=200, max_tokens=800, first=2)
    # The salts keep the streams from sharing any state.
    calls = [(prompt, sampling | {"cache_salt": salt}) for salt in "abcd" for prompt, sampling in distinct]
    with shards.serving(served.folder, 2, *FLAGS) as server:
        worker, expected = server.worker(1), generate(server, *distinct) * 4
        with Streams(server, calls) as streams:
            # So far that a recovery from the state at the prompt's end would compute too much.
            streams.wait_for_tokens(300)
            os.kill(worker, signal.SIGKILL)
            resumed = server.logged(lifecycle="resume", epoch=2)
            assert_streams_undisturbed(lambda call: expected[calls.index(call)], streams.finish())
    assert (resumed["streams"], resumed["planned"]) == (16, False)
    assert resumed["kept_tokens"] + resumed["recomputed_tokens"] >= 8000
    assert resumed["recomputed_tokens"] <= 256 * 16
