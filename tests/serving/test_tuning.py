"""Real servers that choose among planted kernels."""

import os
import signal
from pathlib import Path

import pytest

from phalanx.bench.faults.streams import Streams
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.commands import phalanx
from tests.gpu.serving import Model, calls
from tests.shard import planted_candidates

pytestmark = pytest.mark.slow


def tokens(model, server):
    with Streams(server, calls(8)[:4]) as streams:
        model.check(finished := streams.finish())
    return [stream.token_ids for stream in finished]


def winners(status):
    (card,) = status["tuning"]["cards"]
    return {case: [chosen["candidate"] for chosen in choice["ranges"]] for case, choice in card["cases"].items()}


def test_the_fastest_right_kernel_wins_on_all_ranks_and_is_never_timed_again(deployment, tmp_path):
    model = Model(tmp_path / "model")
    deployment.environment |= {
        WORKER_MODULE_VARIABLE: planted_candidates.__name__,
        planted_candidates.VARIABLE: "1:crashes 0:wrong raises fast",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PHALANX_KERNEL_CACHE": str(tmp_path / "cache"),
    }
    flags = "-tp", 2, "--dtype", "float32", "--max-model-len", 1024, "--max-num-batched-tokens", 64, "--tune-kernels"
    server = deployment.serve(model.folder, *flags, "--max-restarts", 0, "--deterministic")
    status = server.wait_serving()
    reasons = status["tuning"]["passed_over"]
    assert sorted(reasons) == ["linear/crashes", "linear/raises", "linear/wrong"]
    assert "SIGSEGV" in reasons["linear/crashes"] and "ZeroDivisionError" in reasons["linear/raises"]
    assert reasons["linear/wrong"].startswith("on rank 0, ")
    assert (status["epoch"], status["fallbacks"], status["speculation"]["enabled"]) == (2, {}, True)
    assert len(chosen := winners(status)) >= 4 and all("fast" in names for names in chosen.values())
    # The rank that lived loaded its weights once.
    assert len(server.log(event="Checked the kernels", worker_pid=server.worker(0))) == 1
    printed = phalanx("status", "--url", server.address("http")).stdout
    assert "x the default" in printed and "The kernel linear/raises is passed over" in printed
    before = tokens(model, server)
    server.popen.terminate()
    assert server.wait() == 0

    # No candidate is tried now, so none crashes.
    server = deployment.serve(model.folder, *flags, "--deterministic")
    status = server.wait_serving()
    assert (status["epoch"], status["tuning"]["passed_over"], winners(status)) == (1, {}, chosen)
    assert [(line["timed"], line["left"]) for line in server.log(event="Chose the kernels")] == [(0, 0)] * 2
    os.kill(server.worker(1), signal.SIGKILL)
    assert winners(server.wait_serving(2)) == chosen and len(server.log(event="Chose the kernels")) == 2
    assert tokens(model, server) == before
