"""Real servers, one of whose ranks has a wrong kernel or wrong graphs."""

import os
import signal
from pathlib import Path

import pytest

from phalanx.bench.faults.streams import Streams
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.commands import phalanx
from tests.gpu.serving import Model, calls
from tests.shard import planted

_GRAPHS = ("--kernels", "reference", "--max-num-seqs", 4, "--max-num-batched-tokens", 16)
_SIZES = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def serve(model, deployment):
    def start(fault, *flags):
        root = str(Path(__file__).parents[2])
        deployment.environment |= {
            WORKER_MODULE_VARIABLE: planted.__name__,
            planted.VARIABLE: fault,
            "PYTHONPATH": root,
        }
        return deployment.serve(model.folder, "-tp", 2, "--dtype", "float32", "--max-model-len", 1024, *flags)

    return start


def run(server, calls):
    with Streams(server, calls[:4]) as streams:
        return streams.finish()


def recover(server, rank):
    epoch = server.status()["epoch"]
    os.kill(server.worker(rank), signal.SIGKILL)
    return server.wait_serving(epoch + 1)


def warnings(server):
    return [(line["path"], line["reason"]) for line in server.log(level="warning")]


def test_a_wrong_kernel_is_replaced_on_every_rank_and_no_recovery_checks_again(model, serve):
    server = serve("1 linear")
    status = server.wait_serving()
    assert (status["epoch"], list(status["fallbacks"])) == (1, ["linear"])
    assert not status["speculation"]["enabled"]
    assert status["fallbacks"]["linear"].startswith("on rank 1, ")
    assert warnings(server) == list(status["fallbacks"].items())
    assert [entry["event"] for entry in status["timeline"]] == ["fallback", "serving"]
    assert "A safe path replaces linear: on rank 1" in phalanx("status", "--url", server.address("http")).stdout
    # The sound rank has loaded again too.
    checks = server.log(event="Checked the kernels")
    assert [line["failed"] for line in checks if line["worker_pid"] == server.worker(0)] == [0, 0]
    model.check(before := run(server, calls(8)))

    assert recover(server, 1)["fallbacks"] == status["fallbacks"]
    model.check(after := run(server, calls(8)))
    assert [stream.token_ids for stream in after] == [stream.token_ids for stream in before]
    assert server.log(event="Checked the kernels") == checks


def test_a_kernel_that_ends_the_worker_is_replaced(model, serve):
    server = serve("0 attention-crash")
    (reason,) = server.wait_serving()["fallbacks"].values()
    assert "SIGSEGV" in reason
    assert warnings(server) == [("attention", reason)]
    model.check(run(server, calls(8)))


def test_deterministic_refuses_a_safe_path_that_depends_on_the_batch(serve):
    server = serve("1 add_norm", "--deterministic")
    assert server.wait() == 1
    (error,) = server.log(level="error")
    assert "--deterministic cannot be kept: the self-check failed for add_norm (on rank 1, " in error["event"]


def captured(server, count):
    def lines():
        found = server.log(event="Captured a CUDA graph", worker_pid=server.worker(0))
        return found if len(found) >= count else None

    return server.wait_for(lines, f"{count} captures")


def test_an_idle_group_captures_its_graphs_and_again_after_a_recovery(model, serve):
    server = serve("0 graphs", *_GRAPHS)
    server.wait_serving()
    sizes = [(line["kind"], line["tokens"]) for line in captured(server, _SIZES)]
    assert sorted(sizes) == [("decode", 1), ("decode", 2), ("decode", 4), ("prefill", 8), ("prefill", 16)]
    model.check(run(server, calls(8)))
    recover(server, 1)
    captured(server, 2 * _SIZES)
    model.check(run(server, calls(8)))
    assert (len(captured(server, 0)), server.status()["fallbacks"]) == (2 * _SIZES, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said", "epoch"),
    [("wrong", "differs from its eager run", 1), ("uncapturable", "ZeroDivisionError", 1), ("crash", "SIGSEGV", 3)],
)
def test_graphs_that_fail_on_one_rank_are_dropped_by_all(model, serve, fault, said, epoch):
    server = serve(f"1 graphs-{fault}", *_GRAPHS)
    status = server.wait_status(lambda now: len(now["fallbacks"]) == 2 and now["state"] == "serving", "the fallbacks")
    assert (sorted(status["fallbacks"]), status["epoch"]) == (["graphs:decode", "graphs:prefill"], epoch)
    assert all(said in reason for reason in status["fallbacks"].values())
    model.check(run(server, calls(8)))
    assert len(captured(server, 0)) == 2
