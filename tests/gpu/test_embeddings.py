"""An encoder on a real GPU, against transformers and through a device fault."""

import pytest
import torch

from tests.gpu.serving import REHEARSAL, check_no_fallbacks
from tests.models import save_tiny_llama
from tests.shard.models.encoders.saved import expected_states, save_encoder

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
    # tests/serving/test_embeddings.py proves the same on CPU shards.
    *([pytest.mark.large] if REHEARSAL else []),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 3e-2)])
def test_vectors_match_transformers_and_depend_on_no_batch_or_recovery(deployment, tmp_path, dtype, tolerance):
    # Only the Llama's tokenizer stays.
    save_tiny_llama(folder := tmp_path / "model")
    (folder / "generation_config.json").unlink()
    model = save_encoder(folder, hidden_size=128, max_position_embeddings=512, initializer_range=0.1)
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randint(256, (length,), generator=draw) for length in (1, 512, 17, 64, 200)]
    expected = torch.stack([expected_states(model, [(ids, 0 * ids)]).mean(0) for ids in inputs])

    flags = "--device", "cpu" if REHEARSAL else "auto", "--gpu-memory-utilization", 0.1, "--standby", 0
    server = deployment.serve(folder, *flags, "--dtype", dtype, "--deterministic")
    status = server.wait_serving(timeout_s=240)
    assert REHEARSAL or {shard["kernels"] for shard in status["shards"]} == {"cuda"}, server.complaints()
    with server.client() as client:

        def embed(batch):
            found = client.embed([ids.tolist() for ids in batch], normalize=False).embeddings
            return torch.tensor([list(each.values) for each in found])

        alone = torch.cat([embed([ids]) for ids in inputs])
        torch.testing.assert_close(alone, expected, atol=tolerance, rtol=0)
        assert torch.equal(embed(inputs), alone)
        order = deployment.inject("device-error" if REHEARSAL else "illegal-access", 0)
        assert torch.equal(embed(inputs), alone)
        deployment.struck_at(order)
    assert server.wait_serving(2)["epoch"] == 2
    check_no_fallbacks(server)
