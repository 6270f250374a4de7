"""What clients and operators see of a fault under `--on-failure exit`."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from phalanx.bench.deployment import reserve_port, wait_for
from phalanx.bench.faults.streams import Streams
from phalanx.bench.faults.teardown import SEQUENCE, teardown_events
from phalanx.errors import UnavailableError
from phalanx.net.status import read_status
from tests.commands import DOWN, UP, liveness, readiness

SECRET = "my private prompt"
ENDLESS = [(SECRET, {"ignore_eos": True, "stop": ["my private stop"]})]


def serve(deployment, tiny, *flags):
    return deployment.serve(tiny, "-tp", 2, "--on-failure", "exit", *flags)


def ended(deployment, server, code):
    """The one error line of a server that has exited cleanly."""
    assert server.wait() == code
    assert teardown_events(server) == SEQUENCE
    assert deployment.leftovers() == []
    (line,) = server.complaints()
    return line


def test_an_exception_is_reported_with_its_traceback_and_without_the_prompt(deployment, tiny):
    server = serve(deployment, tiny)
    server.wait_serving()
    deployment.inject("exception", 1, at="decode")
    with server.client() as client, pytest.raises(UnavailableError, match="rank 1: MemoryError: injected"):
        client.generate(SECRET, request_id="unlucky", **ENDLESS[0][1])
    line = ended(deployment, server, 3)
    assert (line["level"], line["rank"], line["cause"]) == ("error", 1, "exception")
    assert line["exception"].startswith("Traceback")

    (report,) = deployment.crash_reports()
    assert [str(path) for path in deployment.crash_dir.iterdir()] == [line["crash_report"]]
    assert report["format_version"] == 1
    assert set(report) == {
        *("format_version", "time", "run_id", "epoch", "fault", "outcome", "guilty_request"),
        *("shards", "steps_in_flight", "timeline", "config", "versions"),
    }
    assert [entry["event"] for entry in report["timeline"]] == ["load", "join", "serve", *SEQUENCE]
    (chunk,) = report["steps_in_flight"][0]["batch"]
    assert (chunk["request_id"], chunk["prompt_tokens"]) == ("unlucky", len(SECRET))
    assert all("worker.py" in shard["stacks"] and shard["versions"]["torch"] for shard in report["shards"])
    assert "private" not in json.dumps([report, server.log()])


def test_health_follows_progress_and_turns_before_requests_fail(deployment, tiny):
    server = serve(deployment, tiny, "--step-timeout", 2, "--abort-timeout", 5, "--crash-report-prompts")
    server.wait_serving()
    assert readiness(server) == UP
    deployment.inject("hang", 1, at="prefill")
    with Streams(server, ENDLESS) as streams:
        server.logged(lifecycle="fence")
        assert (readiness(server), liveness(server)) == (DOWN, UP)
        assert not streams.all[0].ended
        assert re.search(r"rank 1: step \d+ made no progress", str(streams.finish()[0].error))
    ended(deployment, server, 3)
    (report,) = deployment.crash_reports()
    assert [shard["confirmed"] for shard in report["shards"]] == [True, False]
    assert "faulty_worker.py" in report["shards"][1]["stacks"]
    assert report["steps_in_flight"][0]["batch"][0]["prompt"] == SECRET


@pytest.mark.parametrize(
    ("fault", "at", "cause", "phase"),
    [
        ("freeze", "start", "frozen", "starting"),
        ("hang", "join", "timed_out", "joining"),
    ],
)
def test_a_fault_while_the_group_forms_names_the_rank_and_the_phase(deployment, tiny, fault, at, cause, phase):
    deployment.inject(fault, None if at == "start" else 1, at=at)
    line = ended(deployment, serve(deployment, tiny, "--join-timeout", 3), 1)
    assert line["cause"] == cause
    assert line["rank"] in ((0, 1) if at == "start" else (1,))
    assert line["phase"] == phase


def test_running_out_of_memory_at_the_first_start_is_not_retried(deployment, tiny):
    deployment.inject("exception", 0, at="load")
    line = ended(deployment, deployment.serve(tiny), 1)
    assert "could not start: rank 0: MemoryError: injected: out of memory" in line["event"]


def test_a_second_fault_in_the_teardown_does_not_hide_the_first(deployment, tiny):
    server = serve(deployment, tiny)
    server.wait_serving()
    deployment.inject("freeze", 0, at="leave")
    os.kill(server.worker(1), signal.SIGKILL)
    line = ended(deployment, server, 3)
    assert (line["rank"], line["cause"]) == (1, "exited")
    assert [shard["replaced"] for shard in deployment.crash_reports()[0]["shards"]] == [True, True]


@pytest.mark.slow
def test_slowness_is_no_fault(deployment, tiny):
    deployment.inject("slow", None, at="start")
    server = deployment.serve(tiny, "--on-failure", "exit", "--step-timeout", 2)
    server.wait_status(lambda status: status["shards"][0]["state"] == "starting", "a worker")
    assert (server.status()["state"], readiness(server), liveness(server)) == ("starting", DOWN, UP)
    with server.client() as client:
        with pytest.raises(UnavailableError, match="still starting"):
            client.generate("Hi")
        client.wait_until_ready()
        compiling = deployment.inject("compile", 0, at="decode")
        assert len(client.generate("Hi", max_tokens=4, ignore_eos=True).token_ids) == 4
        deployment.struck_at(compiling)
    # Between them these take much longer than the step timeout.
    with Streams(server, [([n] * 12_000, {"max_tokens": 1, "ignore_eos": True}) for n in range(6)]) as streams:
        streams.wait_for_tokens()
        assert [stream.finish_reason for stream in streams.finish()] == ["length"] * 6
    assert (server.status()["epoch"], readiness(server), server.complaints()) == (1, UP, [])
    assert server.log(event="Rank 0 is starting")


def test_a_crash_dir_that_cannot_be_written_costs_only_the_report(deployment, tiny):
    server = deployment.serve(tiny, "--on-failure", "exit", "--crash-dir", "/proc/version/crashes")
    server.wait_serving()
    os.kill(server.worker(0), signal.SIGKILL)
    assert server.wait() == 3
    assert sorted(line["level"] for line in server.complaints()) == ["error", "warning"]
    assert "--crash-dir" in server.log(level="warning")[0]["event"]


def test_a_log_that_nobody_reads_holds_nothing_up(deployment, tiny):
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    port = reserve_port()

    def worker():
        try:
            status = read_status(f"127.0.0.1:{port}")
        except UnavailableError:
            return None
        return status["state"] == "serving" and status["shards"][0]["pid"]

    command = [sys.executable, "-P", "-m", "phalanx", "serve", tiny, "--on-failure", "exit", "--port", str(port)]
    server = subprocess.Popen(command, env=deployment.environment, stderr=writer)
    os.kill(wait_for(worker, "serving"), signal.SIGKILL)
    assert server.wait(60) == 3
    assert len(deployment.crash_reports()) == 1
    os.close(reader)
    os.close(writer)
