"""With a draft model, a server gives the tokens and log-probabilities of one without speculation, through faults."""

import json
import os
import shutil
import signal

import pytest

from phalanx.bench.faults.streams import Streams, long_calls
from tests.vision.models import save_qwen3
from tests.vision.pictures import asking, noise

OPTIONS = {"seed": 5, "temperature": 0.7, "logprobs": 1, "max_tokens": 50}
PLAIN = long_calls(4, shared=40, own=20, max_tokens=60)
CONSTRAINED = PLAIN[0][0], OPTIONS | {"regex": "[ -~]{20}(ab|ba){10}"}
ILLUSTRATED = asking(noise(200, 120), "What is it?"), OPTIONS | {"ignore_eos": True}
CALLS = [*PLAIN, CONSTRAINED, ILLUSTRATED]
FLAGS = "--dtype", "float32", "--max-model-len", 512


def contents(server, calls):
    with Streams(server, calls) as streams:
        return [stream.content for stream in streams.finish()]


@pytest.mark.slow
def test_a_hybrid_that_takes_images_with_a_grammar_and_through_a_kill_that_shrinks_the_group(
    shards, deployment, tmp_path
):
    """The draft model is the model in 8 bits, so most of its guesses are right and some are wrong."""
    save_qwen3(folder := tmp_path / "model", "qwen3_5")
    shutil.copytree(folder, draft := tmp_path / "draft")
    with shards.serving(folder, 1, *FLAGS, "--no-speculation") as server:
        expected = contents(server, CALLS)
    assert all(finish_reason for *_, finish_reason in expected)
    settings = {"model": str(draft), "quantization": "int8", "num_speculative_tokens": 3, "adaptive": False}
    flags = "-tp", 2, "--min-shards", 1, "--shrink-after", 0, "--speculative-config", json.dumps(settings)
    (server := deployment.serve(folder, *FLAGS, *flags)).wait_serving()

    def share_accepted(index):
        before = server.status()["drafter"]
        assert contents(server, [CALLS[index]]) == [expected[index]]
        after = server.status()["drafter"]
        accepted, guessed = (after[name] - before[name] for name in ("accepted_tokens", "guessed_tokens"))
        return accepted / guessed

    shares = list(map(share_accepted, range(len(CALLS))))
    assert min(shares[: len(PLAIN)]) > 0.5, shares
    assert 0 < shares[-2] < 1 and shares[-1] > 0, shares

    # Each new size reads the files again, and those are now only pinned.
    shutil.rmtree(draft)
    worker, calls = server.worker(0), [PLAIN[3], CONSTRAINED]
    with Streams(server, calls, repeat=True) as streams:
        streams.wait_for_tokens(2)
        os.kill(worker, signal.SIGKILL)
        server.logged(lifecycle="resume", epoch=3)
        for stream in streams.finish():
            assert stream.content == expected[CALLS.index(stream.call)]
    assert [entry["shards"] for entry in server.status()["timeline"] if "shards" in entry] == [1, 2]
    assert min(map(share_accepted, range(2))) > 0.5
