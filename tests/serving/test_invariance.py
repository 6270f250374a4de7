"""On CPU, a request's tokens and log-probabilities do not depend on how it was scheduled."""

import os
import signal

import pytest

from phalanx.bench.faults.streams import Streams, varied_calls
from tests.models import REAL

PREFIX = "A long time ago, on an island far from any shipping lane, a keeper wrote down what he saw each night. "
CALLS = [
    (PREFIX * (n % 3) + prompt, {**sampling, "logprobs": 0})
    for n, (prompt, sampling) in enumerate(varied_calls(16, 20))
]


def run(server, calls):
    with Streams(server, calls) as streams:
        return [stream.content for stream in streams.finish()]


def one_by_one(server, calls):
    contents = [run(server, [call])[0] for call in calls]
    assert all(len(token_ids) == len(logprobs) == 20 for token_ids, _, logprobs, _ in contents)
    return contents


@pytest.fixture(scope="module")
def alone(shards, tiny):
    with shards.serving(tiny, 2, "--no-enable-prefix-caching") as server:
        return one_by_one(server, CALLS)


@pytest.mark.parametrize("chunk", [1, 7])
def test_with_any_chunk_size(shards, tiny, alone, chunk):
    with shards.serving(tiny, 2, "--max-num-batched-tokens", chunk) as server:
        assert run(server, CALLS[:5]) == alone[:5]


def test_among_others_and_after_preemption(shards, tiny, alone):
    with shards.serving(tiny, 2, "--num-gpu-blocks-override", 24) as server:
        assert run(server, CALLS) == alone
        status = server.status()
    assert status["preemptions"] > 0
    assert status["kv_blocks"] == {"used": 0, "total": 24}


def test_a_real_model_among_others_in_chunks_on_more_threads_and_after_a_prefix_hit(shards):
    with shards.serving(REAL, 2, "--no-enable-prefix-caching", "--threads", 1) as server:
        alone = one_by_one(server, CALLS[:5])
    with shards.serving(REAL, 2, "--threads", 2, "--max-num-batched-tokens", 33) as server, server.client() as client:
        assert run(server, CALLS)[:5] == alone
        prompt, sampling = CALLS[2]
        again = client.generate(prompt, **sampling)
    assert again.usage.cached_tokens == (again.usage.prompt_tokens - 1) // 16 * 16 > 0
    assert (again.token_ids, [entry.logprob for entry in again.logprobs]) == (alone[2][0], alone[2][2])


@pytest.mark.slow
def test_speculation_changes_nothing_whatever_a_request_asks_for_and_through_a_kill(shards):
    passage = "The ferry leaves the north pier at six, and it calls at three islands before noon. "
    asks = [
        {"temperature": 0},
        {"temperature": 0.6, "top_p": 0.9, "seed": 3, "repetition_penalty": 0.9, "presence_penalty": 0.1},
        {"temperature": 0, "stop": ["three isl"]},
        {"temperature": 0, "regex": r"( [A-Za-z]+,?){1,12}( [a-z]+)*\."},
        {"temperature": 0.5, "seed": 1, "regex": r"[^s]*"},
    ]
    calls = [(passage * 3 + "The ferry", {"max_tokens": 48, "logprobs": 2} | ask) for ask in asks]
    with shards.serving(REAL, 2, "--no-speculation") as server:
        expected = run(server, calls)
        assert server.status()["speculation"] == {"enabled": False, "guessed_tokens": 0, "accepted_tokens": 0}
    with shards.serving(REAL, 2) as server:
        for call, content in zip(calls, expected, strict=True):
            before = server.status()["speculation"]
            assert run(server, [call]) == [content]
            assert server.status()["speculation"]["guessed_tokens"] > before["guessed_tokens"]
            assert call is calls[-1] or server.status()["speculation"]["accepted_tokens"] > before["accepted_tokens"]
        worker = server.worker(1)
        with Streams(server, calls[:2], repeat=True) as streams:
            streams.wait_for_tokens(2)
            os.kill(worker, signal.SIGKILL)
            assert server.logged(lifecycle="resume", epoch=2)["kept_tokens"] > 0
            for stream in streams.finish():
                assert stream.content == expected[calls.index(stream.call)]
