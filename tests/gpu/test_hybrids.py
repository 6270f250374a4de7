"""A model of each recurrent mixer on a real GPU, against transformers and through a device fault."""

import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model, calls, captures, run, survive

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h", "lfm2"])
def test_tokens_match_transformers_and_depend_on_no_batch_guess_or_recovery(deployment, tmp_path, case):
    model = Model(tmp_path / "model", case)
    server = model.serve(deployment, "--dtype", "float32", "--deterministic", "--speculation", "--standby", 0)
    # A recovery computes up to 256 tokens of a stream again, and must keep more than it computes.
    *plain, (prompt, sampling) = calls(120, lengths=(530, 600, 700))
    # A bias on few tokens makes any model repeat itself, so that guesses are both right and wrong.
    biased = prompt, sampling | {"logit_bias": {7: 100, 8: 100}}
    alone = [stream for call in (*plain, biased) for stream in run(server, [call])]
    model.check(alone[:-1] + run(server, calls(12)[:4]))
    assert server.status()["speculation"]["accepted_tokens"] > 0
    if not REHEARSAL:
        assert captures(server, kind="decode")
        server.wait_for(lambda: captures(server, kind="prefill"), "a prefill's graph", timeout_s=60)

    expected = {repr(stream.call): stream.content for stream in alone}
    streams, blame = survive(deployment, server, "illegal-access", 0, [*plain, biased])
    assert blame == ("device_error", 0)
    for stream in streams:
        assert stream.content == expected[repr(stream.call)]
