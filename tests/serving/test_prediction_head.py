"""A briefly trained prediction head in a real server."""

import os
import signal

import pytest

from phalanx.bench.faults.streams import Streams
from tests.serving.test_hybrids import assert_streams_undisturbed, generate
from tests.shard.models.heads.trained import SYMBOLS, save_trained, text

FLAGS = "--dtype", "float32", "--max-model-len", 256, "--max-num-batched-tokens", 16
# Otherwise timings would decide when the head guesses.
ALWAYS = "--speculative-config", '{"method": "mtp", "adaptive": false, "num_speculative_tokens": 3}'
PROMPT_TOKENS = 36
SETTINGS = {"max_tokens": 2 * SYMBOLS - PROMPT_TOKENS, "logprobs": 2, "ignore_eos": True}
CALLS = [
    (text(3, 40, PROMPT_TOKENS), SETTINGS | {"temperature": 0}),
    (text(20, 9, PROMPT_TOKENS), SETTINGS | {"temperature": 0.7, "seed": 1}),
]


@pytest.mark.slow
def test_most_guesses_are_accepted_and_no_bit_changes_at_two_shard_counts_and_through_a_kill(shards, tmp_path):
    save_trained(tmp_path)
    with shards.serving(tmp_path, 1, *FLAGS, "--no-speculation") as server:
        expected = {repr(call): generate(server, call)[0] for call in CALLS}
        plain = server.status()
    with shards.serving(tmp_path, 1, *FLAGS) as server:
        assert generate(server, *CALLS) == list(expected.values())
        usual = server.status()
    assert (plain["drafter"], usual["drafter"]["method"], usual["weights_id"]) == (None, "mtp", plain["weights_id"])

    def assert_mostly_accepted(server):
        before = server.status()["drafter"]
        for call in CALLS:
            assert generate(server, call) == [expected[repr(call)]]
        after = server.status()["drafter"]
        guessed, accepted = (after[name] - before[name] for name in ("guessed_tokens", "accepted_tokens"))
        assert accepted > max(guessed / 2, SETTINGS["max_tokens"] / 2)

    with shards.serving(tmp_path, 1, *FLAGS, *ALWAYS) as server:
        assert_mostly_accepted(server)
    with shards.serving(tmp_path, 2, *FLAGS, *ALWAYS) as server:
        assert_mostly_accepted(server)
        worker = server.worker(1)
        with Streams(server, CALLS, repeat=True) as streams:
            streams.wait_for_tokens(20)
            os.kill(worker, signal.SIGKILL)
            server.logged(lifecycle="resume", epoch=2)
            assert_streams_undisturbed(lambda call: expected[repr(call)], streams.finish())
        # These prompts are prefix hits, so the head has seen little of them.
        assert_mostly_accepted(server)
