"""A kernel that really never ends. test_pauses.py has one that really faults."""

import pytest
import torch

from phalanx.bench.faults.faulty_worker import DEVICE_FAULTS
from phalanx.kernels.cuda.compiler import build_cubin
from tests.gpu.serving import calls, run, survive


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_the_faults_compile(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path))
    cubin = build_cubin(DEVICE_FAULTS, torch.float32, architecture)
    assert b".text.illegal_access" in cubin
    assert b".text.spin" in cubin


@pytest.mark.gpu
def test_deterministic_tokens_depend_on_no_batch_and_survive_a_spinning_kernel(model, deployment):
    server = model.serve(deployment, "--deterministic", "--step-timeout", 4)
    alone = [stream for call in calls(200) for stream in run(server, [call])]
    model.check(alone, tolerance=0.2)
    expected = {repr(stream.call): stream.content for stream in alone}
    worker = server.worker(0)
    streams, blame = survive(deployment, server, "spin", 0, calls(200))
    assert blame == ("stuck", 0)
    assert server.worker(0) != worker
    for stream in streams:
        assert stream.content == expected[repr(stream.call)]


def test_deterministic_tokens_do_not_depend_on_speculation(model, deployment):
    # A bias on few tokens makes any model repeat itself, so that guesses are both right and wrong.
    biased = [(prompt, sampling | {"logit_bias": {7: 100, 8: 100}}) for prompt, sampling in calls(200)[:4]]
    results = []
    for flag in ("--no-speculation", "--speculation"):
        server = model.serve(deployment, "--deterministic", "--standby", 0, "--kv-cache-memory-bytes", 1 << 28, flag)
        results.append([stream.content for stream in run(server, biased)])
    assert results[0] == results[1]
    assert server.status()["speculation"]["accepted_tokens"] > 0
