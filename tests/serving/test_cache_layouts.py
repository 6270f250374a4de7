"""Latents in FP8, and Gemma 4's two shapes of blocks, give the bits of one undisturbed shard in real servers."""

import os
import signal

import pytest

from phalanx.bench.faults.streams import Streams, long_calls
from tests.failures.test_mirror import mirror_files
from tests.serving.test_hybrids import assert_streams_undisturbed, content, generate
from tests.shard.models.cases import save_case
from tests.shard.models.gemma4.variants import save_variant

# The prompts share three blocks, which is past the indexer's top-k and the sliding window.
CALLS = long_calls(2, shared=50, own=20, max_tokens=150)
# With two tokens to choose from, a random model repeats itself, and some draft tokens are right and some wrong.
REPEATING = CALLS[0][0], CALLS[0][1] | {"logit_bias": {70: 100, 71: 100}}
CACHE_BYTES, MIRROR_BYTES = 4 << 20, 2 << 20
FLAGS = "--dtype", "float32", "--max-model-len", 256
FLAGS += "--kv-cache-memory-bytes", CACHE_BYTES, "--kv-mirror-memory-bytes", MIRROR_BYTES


def mirror_bytes(server):
    return sum(512 * file.stat().st_blocks for file in mirror_files(server.worker(0)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm_moe_dsa", pytest.param("gemma4", marks=pytest.mark.large)])
def test_a_prefix_hit_draft_tokens_and_a_kill_that_shrinks_the_group(shards, tmp_path, family):
    is_latent = family != "gemma4"
    save_case(tmp_path, family) if is_latent else save_variant(tmp_path, "experts")
    flags = *FLAGS, "--kv-cache-dtype", "fp8" if is_latent else "auto"
    with shards.serving(tmp_path, 1, *flags, "--no-enable-prefix-caching", "--no-speculation") as server:
        expected = {repr(call): generate(server, call)[0] for call in (*CALLS, REPEATING)}
        alone = server.status()
    flags += "--min-shards", 2, "--shrink-after", 0, "--max-num-batched-tokens", 37
    with shards.serving(tmp_path, 3, *flags) as server, server.client() as client:
        for call, cached_tokens in zip((*CALLS, REPEATING), (0, 48, 64), strict=True):
            response = client.generate(call[0], **call[1])
            assert ([content(response)], response.usage.cached_tokens) == (expected[repr(call)], cached_tokens)
        status, worker = server.status(), server.worker(1)
        with Streams(server, [*CALLS, REPEATING], repeat=True) as streams:
            streams.wait_for_tokens(40)
            os.kill(worker, signal.SIGKILL)
            shrunk, grown = (server.logged(lifecycle="resume", epoch=epoch) for epoch in (2, 3))
            assert_streams_undisturbed(lambda call: expected[repr(call)], streams.finish())
        sizes = [entry["shards"] for entry in server.status()["timeline"] if "shards" in entry]
        # Each file's last page of memory may be partly used.
        assert 0 < mirror_bytes(server) <= MIRROR_BYTES + 8 * os.sysconf("SC_PAGE_SIZE")
    assert (sizes, shrunk["recomputed_tokens"], grown["recomputed_tokens"]) == ([2, 3], 0, 0)
    assert shrunk["kept_tokens"] > 0
    assert 0 < status["speculation"]["accepted_tokens"] < status["speculation"]["guessed_tokens"]
    assert status["kv_cache_dtype"] == ("fp8_e4m3" if is_latent else "float32")
    if is_latent:
        # Four latents of 32 + 16 numbers and two indexers' keys of 32, in a byte each, at any shard count.
        # In the mirror, each slot also has a checksum.
        block_bytes = 16 * (4 * 48 + 2 * 32)
        for each in alone, status:
            totals = each["kv_blocks"]["total"], each["kv_mirror_blocks"]["total"]
            assert totals == (CACHE_BYTES // block_bytes, MIRROR_BYTES // (block_bytes + 16 * 8))
