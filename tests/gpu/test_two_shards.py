"""Two shards: on two GPUs if there are two, and otherwise on one."""

import signal

import pytest
import torch

from phalanx.bench.faults.faulty_worker import SHARE_GPU_VARIABLE
from phalanx.errors import PhalanxError
from tests.gpu.serving import REHEARSAL, calls, captures, run, survive

pytestmark = pytest.mark.gpu


@pytest.fixture
def serve_two(model, deployment, capsys):
    def say(text):
        with capsys.disabled():
            print(f"\nTWO SHARDS: {text}")

    def serve(*flags):
        flags = "-tp", 2, "--join-timeout", 30, *flags
        if shared := torch.cuda.device_count() < 2:
            deployment.environment[SHARE_GPU_VARIABLE] = "nccl"
        try:
            server = model.serve(deployment, *flags)
        except PhalanxError as error:
            if not shared:
                raise
            say(f"over GLOO on one GPU, so NCCL between ranks is NOT TESTED. With NCCL: {error}")
            deployment.signal_all(signal.SIGKILL)
            for report in deployment.crash_dir.glob("*"):
                report.unlink()
            deployment.environment[SHARE_GPU_VARIABLE] = "gloo"
            return model.serve(deployment, *flags), False
        if REHEARSAL:
            return server, False
        line = server.logged(event="NCCL is connected")
        say(f"over NCCL {line['version']} {line['transports']} on {'one GPU' if shared else 'two GPUs'}")
        return server, True

    return serve


def test_a_rank_is_killed_and_another_frozen_mid_step(model, deployment, serve_two):
    server, nccl = serve_two("--dtype", "float32")
    model.check(run(server, calls(20)))
    for fault, rank, cause in ("kill", 1, "exited"), ("freeze", 0, "frozen"):
        survivor = server.worker(1 - rank)
        streams, blame = survive(deployment, server, fault, rank, calls(60))
        assert blame == (cause, rank)
        model.check(streams)
        # It aborted its communicator, and made another in the same process.
        assert server.worker(1 - rank) == survivor, server.complaints()
        if nccl:
            joined = server.log(event="NCCL is connected", worker_pid=survivor)
            graphs = [line["timestamp"] for line in captures(server) if line["worker_pid"] == survivor]
            assert min(graphs) < joined[-1]["timestamp"] < max(graphs)


def test_deterministic_recovery_is_token_identical(model, deployment, serve_two):
    server, _ = serve_two("--deterministic")
    alone = [stream for call in calls(40) for stream in run(server, [call])]
    model.check(alone, tolerance=0.2)
    expected = {repr(stream.call): stream.content for stream in alone}
    for stream in survive(deployment, server, "kill", 1, calls(40))[0]:
        assert stream.content == expected[repr(stream.call)]
