"""A real collective between two processes, in a CUDA graph: on two GPUs if there are two, and otherwise on one."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.shard.collectives import libnccl
from tests.gpu import nccl_drill
from tests.gpu.serving import REHEARSAL
from tests.shard.collectives.fake_nccl import FakeNccl

ROOT = Path(__file__).parents[2]


@pytest.mark.gpu
def test_a_stuck_replay_is_aborted_and_a_new_communicator_follows(tmp_path, request):
    if REHEARSAL:
        rehearse(tmp_path, HostGpu)
        pytest.skip("NCCL between ranks was NOT TESTED: this was a rehearsal on a stand-in")
    if not (gpus := min(torch.cuda.device_count(), 2) if torch.cuda.is_available() else 0):
        pytest.skip("needs an NVIDIA GPU")

    logs, ranks = [tmp_path / f"rank-{rank}.log" for rank in range(2)], []
    with contextlib.ExitStack() as cleanup:
        for rank, log in enumerate(logs):
            # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
            sharing = {"NCCL_HOSTID": f"phalanx-{rank}", "NCCL_NET": "Socket"} if gpus == 1 else {}
            command = [sys.executable, "-m", nccl_drill.__name__, str(rank), str(rank % gpus), tmp_path]
            output = cleanup.enter_context(log.open("wb"))
            ranks.append(subprocess.Popen(command, env=os.environ | sharing, cwd=ROOT, stdout=output, stderr=output))
            cleanup.callback(ranks[-1].kill)

        def is_over():
            codes = [process.poll() for process in ranks]
            return any(codes) or codes == [0, 0]

        wait_for(is_over, "the ranks", 2.5 * nccl_drill.PATIENCE_S)
        assert [process.returncode for process in ranks] == [0, 0], "\n".join(log.read_text() for log in logs)
    transports, seconds = ((tmp_path / name).read_text() for name in ("transports-0", "left-1-0"))
    where = "one GPU" if gpus == 1 else "two GPUs"
    request.node.user_properties.append(("note", f"a stuck replay over {transports} on {where} ended in {seconds} s"))


def test_the_drill_passes_on_a_stand_in(tmp_path):
    nccl = rehearse(tmp_path, HostGpu)
    assert [communicator.freed for communicator in nccl.communicators] == [True] * 4
    # Rank 0 entered one collective more than its peer before the first abort, and none before the second.
    calls = [[communicator.calls for communicator in nccl.communicators if communicator.rank == r] for r in (0, 1)]
    assert calls[0][0] > calls[1][0] == calls[0][1] == calls[1][1]


def test_the_drill_notices_a_graph_that_replays_nothing(tmp_path):
    class Forgetful(HostGpu):
        def capture(self, launch):
            graph, result = super().capture(launch)
            graph.replay = lambda: None
            return graph, result

    with pytest.raises(AssertionError, match="the sums of round 2"):
        rehearse(tmp_path, Forgetful)


class HostGpu:
    """A graph is the list of collectives that the stand-in library recorded, and a replay runs them on a thread."""

    device = torch.device("cpu")

    def __init__(self, nccl, rank):
        self._nccl, self._rank = nccl, rank
        self._stream = None

    def capture(self, launch):
        communicator = self._nccl.of(self._rank)
        communicator.capture = kernels = []
        result = launch()
        communicator.capture = None

        def replay():
            self._stream = threading.Thread(target=lambda: [kernel() for kernel in kernels], daemon=True)
            self._stream.start()

        return SimpleNamespace(replay=replay, reset=lambda: self._nccl.destroy_graphs(self._rank)), result

    def is_idle(self):
        return not (self._stream and self._stream.is_alive())


def rehearse(folder, kind):
    """Both ranks as threads, on the stand-in for NCCL, which is returned."""
    nccl = FakeNccl()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as cleanup:
        patch.setattr(ctypes, "CDLL", lambda name: nccl)
        patch.setattr(os, "environ", {})
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=1))
        for cached in libnccl.load, libnccl.capture_log:
            cached.cache_clear()
            cleanup.callback(cached.cache_clear)
        libnccl.capture_log()
        pool = ThreadPoolExecutor(2)
        cleanup.callback(pool.shutdown, wait=False)
        list(pool.map(lambda rank: nccl_drill.drill(rank, kind(nccl, rank), folder), range(2)))
    assert nccl.breaches == []
    return nccl
