"""Signals to the top process."""

import os
import pstats
import signal
import subprocess
import sys

import psutil
import pytest

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.bench.faults.streams import Streams
from phalanx.bench.faults.teardown import SEQUENCE, teardown_events
from phalanx.errors import UnavailableError
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.commands import DOWN, UP, liveness, readiness, thaw

ENDLESS = [("Hi", {"ignore_eos": True})]


def assert_clean(deployment, server):
    assert server.wait() == 0
    assert teardown_events(server) == SEQUENCE
    assert server.complaints() == deployment.leftovers() == deployment.crash_reports() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "count"),
    [("ctrl-c", 1), ("sigterm-to-all", 2), ("hangup", 1), pytest.param("sigterm", 1, marks=pytest.mark.large)],
)
def test_a_signal_lets_open_streams_finish(deployment, tiny, how, count):
    patient = "--drain-timeout", 200, "--heartbeat-timeout", 200, "--step-timeout", 200
    server = deployment.serve(tiny, "-tp", count, *patient)
    server.wait_serving()
    # Holds the stream open while the drain is looked at.
    held = deployment.inject("freeze", 0, at="decode")
    with Streams(server, [("Hi", {"max_tokens": 50, "ignore_eos": True})]) as streams, server.client() as client:
        deployment.struck_at(held)
        if how == "sigterm":
            server.popen.terminate()
        elif how == "hangup":
            # From the terminal, and then from its shell.
            os.killpg(server.pid, signal.SIGHUP)
            server.logged(lifecycle="drain")
            os.killpg(server.pid, signal.SIGHUP)
        else:
            os.killpg(server.pid, signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)
        server.logged(lifecycle="drain")
        assert (server.status()["state"], readiness(server), liveness(server)) == ("draining", DOWN, UP)
        with pytest.raises(UnavailableError, match="stopping"):
            client.generate("Hi")
        thaw(server.worker(0))
        (stream,) = streams.finish()
    assert (len(stream.token_ids), stream.finish_reason) == (50, "length")
    assert_clean(deployment, server)


def test_the_drain_delay_still_serves_and_a_second_signal_stops_at_once(deployment, tiny):
    server = deployment.serve(tiny, "--drain-delay", 600, "--standby", 1)
    server.wait_serving()
    server.popen.terminate()
    server.logged(lifecycle="drain")
    assert readiness(server) == DOWN
    with Streams(server, ENDLESS) as streams:
        streams.wait_for_tokens(2)
        server.popen.terminate()
        assert "stopped before this request finished" in str(streams.finish()[0].error)
    assert server.wait() == 0
    assert deployment.leftovers() == []


def test_the_drain_timeout_cuts_what_is_left(deployment, tiny):
    server = deployment.serve(tiny, "--drain-timeout", 0.2)
    server.wait_serving()
    with Streams(server, ENDLESS) as streams:
        streams.wait_for_tokens()
        server.popen.terminate()
        assert isinstance(streams.finish()[0].error, UnavailableError)
    assert server.wait() == 0
    assert [line["lifecycle"] for line in server.complaints()] == ["cut"]


@pytest.mark.parametrize("state", ["connecting", "starting"])
def test_ctrl_c_while_starting(deployment, tiny, state):
    deployment.inject("hang", None, at="start")
    server = deployment.serve(tiny, "-tp", 2)
    server.logged(event=f"Rank 0 is {state}")
    os.killpg(server.pid, signal.SIGINT)
    assert_clean(deployment, server)


@pytest.mark.slow
def test_after_sigkill_no_child_remains_and_the_ports_are_free(deployment, tiny):
    ports = []
    for moment, count in (("load", 1), ("idle", 1), ("decode", 2)):
        stuck = moment != "idle" and deployment.inject("hang-gil", count - 1, at=moment)
        server = deployment.serve(tiny, "-tp", count, *ports)
        ports = ["--port", server.address("http").split(":")[1], "--grpc-port", server.address("grpc").split(":")[1]]
        if moment != "load":
            server.wait_serving()
        with Streams(server, ENDLESS if moment == "decode" else []):
            if stuck:
                deployment.struck_at(stuck)
            server.popen.kill()
            server.wait()
        wait_for(lambda: not deployment.leftovers(), "the children to end", timeout_s=20)


def test_a_profiler_returns_and_no_finaliser_can_hang_the_exit(deployment, tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        "import sys, time\n"
        "class Stuck:\n"
        "    def __del__(self, sleep=time.sleep): sleep(600)\n"
        "sys.stuck = Stuck()\n"
        "from phalanx.cli import main\n"
        "main()\n"
    )
    command = [sys.executable, "-m", "cProfile", "-o", tmp_path / "profile", script, "serve", tmp_path / "missing"]
    assert subprocess.run(command, env=deployment.environment, timeout=120).returncode == 1
    assert pstats.Stats(str(tmp_path / "profile")).total_calls > 0
    assert deployment.leftovers() == []


def test_a_worker_that_is_still_starting_does_not_outlive_a_killed_service(tiny, tmp_path):
    (tmp_path / "slow_worker.py").write_text("import time\ntime.sleep(600)")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Deployment({WORKER_MODULE_VARIABLE: "slow_worker", "PYTHONPATH": path}) as deployment:
        server = deployment.serve(tiny, "--on-failure", "exit", "--heartbeat-timeout", 200)
        psutil.Process(wait_for(lambda: server.status()["shards"][0]["pid"], "a worker")).parent().kill()
        assert server.wait() == 1
        assert deployment.leftovers() == []
