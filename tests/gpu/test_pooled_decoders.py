"""A decoder that pools on a real GPU, where short steps are padded for graphs and sums pass through pinned memory."""

import json

import pytest
import torch

from tests.gpu.serving import REHEARSAL, check_no_fallbacks
from tests.models import save_tiny

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
    # tests/serving/test_pooled_decoders.py proves the same on CPU shards.
    *([pytest.mark.large] if REHEARSAL else []),
]


@pytest.mark.parametrize("mode", ["MEAN", "LAST"])
def test_vectors_match_transformers_and_depend_on_no_chunks_or_batch(deployment, tmp_path, mode):
    model = save_tiny(folder := tmp_path / "model", "llama", head_dim=64, initializer_range=0.05).float()
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randint(256, (length,), generator=draw) for length in (1, 150, 17, 64)]
    with torch.no_grad():
        states = [model.model(ids[None]).last_hidden_state[0] for ids in inputs]
    expected = torch.stack([rows.mean(0) if mode == "MEAN" else rows[-1] for rows in states])

    flags = "--device", "cpu" if REHEARSAL else "auto", "--gpu-memory-utilization", 0.1, "--standby", 0
    flags += "--runner", "pooling", "--pooler-config", json.dumps({"pooling_type": mode}), "--dtype", "float16"
    server = deployment.serve(folder, *flags, "--deterministic", "--max-num-batched-tokens", 64, "--max-model-len", 256)
    server.wait_serving(timeout_s=240)
    with server.client() as client:

        def embed(batch):
            found = client.embed([ids.tolist() for ids in batch], normalize=False).embeddings
            return torch.tensor([list(each.values) for each in found])

        alone = torch.cat([embed([ids]) for ids in inputs])
        torch.testing.assert_close(alone, expected, atol=3e-2, rtol=0)
        assert torch.equal(embed(inputs), alone)
    check_no_fallbacks(server)
