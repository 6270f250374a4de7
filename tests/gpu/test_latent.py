"""A sparse latent model in NVFP4, and a Gemma 4, served on a real GPU and through a device fault.

tests/kernels/cuda/test_latent_models.py compares such models with the reference and with transformers.
"""

import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model, calls, captures, run, survive

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]


@pytest.mark.parametrize("case", ["sparse-nvfp4", "gemma4"])
def test_with_an_fp8_cache_tokens_depend_on_no_batch_or_recovery(deployment, tmp_path, case):
    """On tensor cores, if the GPU has bfloat16. The self-check compares each kernel with the reference."""
    dtype = "bfloat16" if REHEARSAL or torch.cuda.get_device_capability() >= (8, 0) else "float32"
    flags = "--dtype", dtype, "--kv-cache-dtype", "fp8", "--deterministic", "--standby", 0
    server = Model(tmp_path / "model", case).serve(deployment, *flags)
    # A recovery computes up to 256 tokens of a stream again, and must keep more than it computes.
    long_calls = calls(120, lengths=(530, 600, 700))
    expected = {repr(stream.call): stream.content for call in long_calls for stream in run(server, [call])}
    if not REHEARSAL:
        assert captures(server, kind="decode")
        server.wait_for(lambda: captures(server, kind="prefill"), "a prefill's graph", timeout_s=60)

    streams, blame = survive(deployment, server, "illegal-access", 0, long_calls)
    assert blame == ("device_error", 0)
    for stream in streams:
        assert stream.content == expected[repr(stream.call)]
