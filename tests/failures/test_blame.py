"""Which faults are held against a request, with real workers."""

import os
import signal

import pytest

from phalanx.bench.faults.streams import Streams, undisturbed
from phalanx.errors import QuarantinedError, UnavailableError
from phalanx.shard.service import oom_watch


def test_a_request_that_crashes_every_decode_is_quarantined(deployment, tiny):
    server = deployment.serve(tiny)
    server.wait_serving()
    neighbour = [([1] * 20, {"temperature": 0, "max_tokens": 300, "ignore_eos": True})]
    judge = undisturbed(server, neighbour)
    deployment.inject("exception", 0, at="decode", seed=666)
    with Streams(server, neighbour, repeat=True) as streams, server.client() as client:
        streams.wait_for_tokens(2)
        with pytest.raises(QuarantinedError, match="even when run alone"):
            client.generate([3, 4], seed=666, max_tokens=100, ignore_eos=True, request_id="poison")
        counts = judge(streams.finish())
    assert (counts["failed"], counts["changed"]) == (0, 0)
    reports = server.wait_for(lambda: (found := deployment.crash_reports())[3:] and found, "the reports")
    assert [report["guilty_request"] for report in reports] == [None, None, None, "poison"]


@pytest.mark.parametrize(
    ("fault", "at", "shards"), [("exception", "decode", 1), pytest.param("hang", "step", 2, marks=pytest.mark.slow)]
)
def test_a_rank_that_fails_every_step_is_blamed_and_no_request_is(deployment, tiny, fault, at, shards):
    limits = "--max-restarts", 1, "--step-timeout", 3
    server = deployment.serve(tiny, "-tp", shards, *limits)
    server.wait_serving()
    deployment.inject(fault, shards - 1, at=at, recurs=True)
    with Streams(server, [([n + 1] * 20, {"max_tokens": 30, "ignore_eos": True}) for n in range(4)]) as streams:
        assert server.wait() == 3
        assert {type(stream.error) for stream in streams.finish()} == {UnavailableError}
    reports = deployment.crash_reports()
    assert [(report["fault"]["rank"], report["guilty_request"]) for report in reports] == [(shards - 1, None)] * 3
    assert "no request is to blame" in reports[-1]["fault"]["detail"] and "--max-restarts" in reports[-1]["outcome"]


@pytest.mark.slow
def test_requests_go_on_unchanged_once_a_rank_that_crashed_in_every_step_is_sound(deployment, tiny):
    server = deployment.serve(tiny, "--max-restarts", 20)
    server.wait_serving()
    judge = undisturbed(server, calls := [([1] * 20, {"temperature": 0, "max_tokens": 30, "ignore_eos": True})])
    order = deployment.inject("segfault", 0, recurs=True)
    with Streams(server, calls) as streams:
        # As many as would convict the request.
        server.wait_for(lambda: deployment.crash_reports()[3:], "the reports")
        order.unlink()
        counts = judge(streams.finish())
    assert (counts["failed"], counts["changed"]) == (0, 0)


@pytest.mark.slow
def test_outside_kills_and_stops_only_pause_a_request(deployment, tiny):
    """Each comes before the request's first token, so nothing clears it."""
    server = deployment.serve(tiny, "--standby", 1, "--heartbeat-timeout", 5)
    server.wait_serving()
    held = deployment.inject("hang", 0, at="prefill")
    with Streams(server, [([5] * 100, {"max_tokens": 4, "ignore_eos": True})]) as streams:
        for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL):
            deployment.struck_at(held)
            worker = server.worker(0)
            if len(deployment.crash_reports()) < 3:
                held = deployment.inject("hang", 0, at="prefill")
            epoch = server.status()["epoch"]
            os.kill(worker, number)
            server.wait_for(lambda epoch=epoch: len(deployment.crash_reports()) == epoch, "the report")
        (stream,) = streams.finish()
    assert (stream.error, len(stream.token_ids)) == (None, 4)
    assert [report["fault"]["signalled"] for report in deployment.crash_reports()] == [True] * 4


def test_only_a_recent_kill_by_the_kernel_counts_as_a_lack_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(oom_watch, "_COUNTERS", counters := tmp_path / "vmstat")
    now = 100
    monkeypatch.setattr(oom_watch.time, "monotonic", lambda: now)
    assert not oom_watch.OomWatch().has_just_killed()
    counters.write_text("pgfault 9\noom_kill 3\n")
    watch = oom_watch.OomWatch()
    assert not watch.has_just_killed()
    counters.write_text("pgfault 9\noom_kill 4\n")
    watch.look()
    now += 3
    assert watch.has_just_killed()
    now += 60
    assert not watch.has_just_killed()
