"""Two shards: on two GPUs if there are two, and otherwise on one."""

import contextlib
import signal

import pytest
import torch

from phalanx.bench.faults.faulty_worker import SHARE_GPU_VARIABLE
from phalanx.errors import PhalanxError
from tests.gpu.serving import REHEARSAL, calls, captures, run, survive

pytestmark = pytest.mark.gpu


@pytest.fixture
def serve_two(model, deployment, request):
    """Gives a server, and whether NCCL carries it. If not, the test still runs, and if it holds it ends as skipped."""

    @contextlib.contextmanager
    def serve(*flags):
        flags = "-tp", 2, "--join-timeout", 30, *flags
        if shared := torch.cuda.device_count() < 2:
            deployment.environment[SHARE_GPU_VARIABLE] = "nccl"
        without_nccl = "this was a rehearsal on CPU shards" if REHEARSAL else ""
        try:
            server = model.serve(deployment, *flags)
        except PhalanxError as error:
            if REHEARSAL or not shared:
                raise
            without_nccl = f"two shards on one GPU ran over Gloo, since they did not start with NCCL: {error}"
            deployment.signal_all(signal.SIGKILL)
            for report in deployment.crash_dir.glob("*"):
                report.unlink()
            deployment.environment[SHARE_GPU_VARIABLE] = "gloo"
            server = model.serve(deployment, *flags)

        yield server, not without_nccl

        if without_nccl:
            pytest.skip(f"NCCL between ranks was NOT TESTED: {without_nccl}")
        joins = server.log(event="NCCL is connected")
        # At the start, and again after a recovery.
        assert all([line["rank"] for line in joins].count(rank) >= 2 for rank in (0, 1)), joins
        where = f"{joins[0]['transports']} on {'one GPU' if shared else 'two GPUs'}"
        chosen = [line["by_bytes"] for line in server.log(event="Chose the collectives")]
        refused = server.log(event="NCCL carries all collectives, because the one-shot kernels cannot")
        # Both ranks, in the first group and in each recovery that needs the kernels, have one answer.
        assert len(chosen + refused) >= 2 and all(choice == chosen[0] for choice in chosen), (chosen, refused)
        small = chosen[0] if chosen else refused[0]["reason"]
        request.node.user_properties.append(("note", f"TWO SHARDS over NCCL {joins[0]['version']} {where}; {small}"))

    return serve


def test_a_rank_is_killed_and_another_frozen_mid_step(model, deployment, serve_two):
    with serve_two("--dtype", "float32") as (server, nccl):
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
    with serve_two("--deterministic") as (server, _):
        alone = [stream for call in calls(40) for stream in run(server, [call])]
        model.check(alone, tolerance=0.2)
        expected = {repr(stream.call): stream.content for stream in alone}
        for stream in survive(deployment, server, "kill", 1, calls(40))[0]:
            assert stream.content == expected[repr(stream.call)]
