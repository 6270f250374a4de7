"""Whole servers on real GPUs."""

import os
import signal

import pytest
import torch

from phalanx.bench.faults.streams import Streams, varied_calls
from tests.models import save_tiny_llama

pytestmark = pytest.mark.gpu

PROMPT = list(range(70))


@pytest.mark.parametrize("shards", [1, 2])
def test_gpus_are_chosen_match_transformers_and_recover(deployment, tmp_path, shards):
    if torch.cuda.device_count() < shards:
        pytest.skip(f"needs NVIDIA GPUs: {shards}")
    model = save_tiny_llama(tmp_path, vocab_size=257, eos_token_id=None)
    flags = "--device", "auto", "--dtype", "float32", "--kv-cache-memory-bytes", 1 << 28
    server = deployment.serve(tmp_path, "-tp", shards, *flags)
    assert [shard["kernels"] for shard in server.wait_serving()["shards"]] == ["cuda"] * shards
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)[0, len(PROMPT) :].tolist()

    for epoch, number in enumerate((signal.SIGKILL, signal.SIGSTOP), start=2):
        with Streams(server, varied_calls(4, max_tokens=200), repeat=True) as streams, server.client() as client:
            streams.wait_for_tokens(2)
            os.kill(server.worker(shards - 1), number)
            server.wait_serving(epoch)
            assert client.generate(PROMPT, max_tokens=20, temperature=0, ignore_eos=True).token_ids == expected
            assert {len(stream.token_ids) for stream in streams.finish()} == {200}
