"""`--on-failure recover`, the default."""

import os
import shutil
import signal

import psutil
import pytest

from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.errors import DeadlineError, OverloadedError, QuarantinedError, UnavailableError
from tests.commands import DOWN, UP, liveness, readiness, thaw
from tests.models import REAL


def test_sixteen_streams_of_a_real_model_survive_the_loss_of_each_rank(deployment):
    server, calls = deployment.serve(REAL, "-tp", 2, "--standby", 1), varied_calls(16, max_tokens=24)
    server.wait_serving()
    judge = undisturbed(server, calls)
    for rank in (0, 1):
        before = server.wait_serving(standbys=1)
        with Streams(server, calls, repeat=True) as streams:
            streams.wait_for_tokens(3)
            os.kill(server.worker(rank), signal.SIGKILL)
            after = server.wait_serving(before["epoch"] + 1)
            counts = judge(streams.finish())
        assert (counts["failed"], counts["changed"]) == (0, 0)
        resumed = server.logged(lifecycle="resume", epoch=after["epoch"])
        assert resumed["recomputed_tokens"] == 0 < resumed["kept_tokens"]
        assert after["shards"][rank]["pid"] == before["standbys"][0]["pid"]
        assert after["shards"][1 - rank]["pid"] == before["shards"][1 - rank]["pid"]
    assert [line["rank"] for line in server.complaints()] == [0, 1]


def test_a_recovery_keeps_unseeded_draws_and_loaded_weights_but_with_no_mirror_no_blocks(deployment, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    server = deployment.serve(folder, "-tp", 2, "--kv-mirror-memory-bytes", 0)
    server.wait_serving()
    (folder / "model.safetensors").unlink()
    with server.client() as client:
        assert [client.generate([9] * 40, max_tokens=1).usage.cached_tokens for _ in range(2)] == [0, 32]
        workers = [server.worker(0), server.worker(1)]
        deployment.inject("exception", 0, at="decode")
        disturbed = client.generate("Hi", max_tokens=100, ignore_eos=True)
        (report,) = server.wait_for(deployment.crash_reports, "a crash report")
        seed = report["steps_in_flight"][0]["batch"][0]["sampling"]["seed"]
        again = client.generate("Hi", max_tokens=100, ignore_eos=True, seed=seed)
        assert disturbed.token_ids == again.token_ids
        assert client.generate([9] * 40, max_tokens=1).usage.cached_tokens == 0
    assert [server.worker(0), server.worker(1)] == workers
    assert server.status()["epoch"] == 2


@pytest.mark.slow
def test_a_fault_in_any_phase_names_its_rank_and_stacks_need_no_working_interpreter(deployment, tiny):
    # Over Gloo, the peer of a dead rank has an error of its own to report.
    server = deployment.serve(tiny, "-tp", 2, "--kernels", "reference")
    server.wait_serving()
    with server.client() as client:
        for faults in (
            [("segfault", "decode"), ("kill", "load")],
            [("hang-gil", "decode"), ("freeze", "join")],
        ):
            for fault, at in faults:
                deployment.inject(fault, 1, at=at)
            assert len(client.generate(faults[0][0], max_tokens=4, ignore_eos=True).token_ids) == 4
    lines, reports = server.complaints(), deployment.crash_reports()
    assert [(line["rank"], line["cause"]) for line in lines] == [(1, "exited")] * 2 + [(1, "frozen")] * 2
    assert [line["phase"] for line in lines[1::2]] == ["loading", "joining"]
    assert "SIGSEGV" in lines[0]["event"]
    assert "in reach" in reports[0]["shards"][1]["stacks"]
    assert "_hang_holding_the_gil" in reports[2]["shards"][1]["stacks"]


def test_requests_wait_for_a_recovery_within_bounds(deployment, tiny):
    server = deployment.serve(tiny, "--max-queued-requests", 2, "--recovery-timeout", 8, "--join-timeout", 200)
    server.wait_serving()
    stuck = deployment.inject("hang", 0, at="join")
    psutil.Process(server.worker(0)).parent().kill()
    server.wait_status(lambda status: status["state"] == "recovering", "the fault")
    assert (readiness(server), liveness(server)) == (DOWN, UP)
    with server.client() as client:
        with pytest.raises(DeadlineError):
            client.generate("Hi", timeout_s=0.2)
        server.wait_status(lambda status: not status["requests"]["waiting"], "an empty queue")
        with Streams(server, varied_calls(3, max_tokens=4)) as streams:
            errors = sorted((type(stream.error).__name__, str(stream.error)) for stream in streams.finish())
    assert [name for name, _ in errors] == [OverloadedError.__name__] + [UnavailableError.__name__] * 2
    assert "did not recover within 8 s" in errors[1][1]
    deployment.struck_at(stuck)


def test_requests_that_arrive_in_a_recovery_are_served_and_a_drain_waits_for_it(deployment, tiny):
    server = deployment.serve(tiny, "--drain-timeout", 200, "--heartbeat-timeout", 200)
    server.wait_serving()
    held = deployment.inject("freeze", 0, at="join")
    os.kill(server.worker(0), signal.SIGKILL)
    deployment.struck_at(held)
    with Streams(server, varied_calls(3, max_tokens=4)) as streams:
        server.wait_status(lambda status: status["requests"]["waiting"] == 3, "the requests")
        server.popen.terminate()
        server.logged(lifecycle="drain")
        assert server.status()["state"] == "recovering"
        thaw(server.worker(0))
        assert [len(stream.token_ids) for stream in streams.finish()] == [4] * 3
    assert server.wait() == 0


@pytest.mark.slow
def test_only_the_request_that_crashes_shards_fails(deployment, tiny):
    server = deployment.serve(tiny, "-tp", 2)
    server.wait_serving()
    innocent = [([n + 1] * 20, {"temperature": 0, "max_tokens": 300, "ignore_eos": True}) for n in range(4)]
    judge = undisturbed(server, innocent)
    with Streams(server, innocent) as streams:
        used = {token for stream in streams.finish() for token in stream.token_ids}
    poison = next(token for token in range(10, 256) if token not in used)
    deployment.inject("segfault", 1, token_id=poison)
    with Streams(server, innocent, repeat=True) as streams, server.client() as client:
        streams.wait_for_tokens(2)
        with pytest.raises(QuarantinedError, match=r"even when run alone.*SIGSEGV"):
            client.generate([1, poison, 2], request_id="poison")
        counts = judge(streams.finish())
        epoch = server.wait_serving()["epoch"]
        with pytest.raises(QuarantinedError):
            client.generate([1, poison, 2])
    assert (counts["failed"], counts["changed"], server.status()["epoch"]) == (0, 0, epoch)
    assert [report["guilty_request"] for report in deployment.crash_reports()] == [None, None, None, "poison"]


def test_failures_that_nothing_explains_end_in_a_non_zero_exit(deployment, tiny):
    server = deployment.serve(tiny, "--max-restarts", 2)
    server.wait_serving()
    for _ in range(2):
        deployment.inject("kill", 0, at="load")
    os.kill(server.worker(0), signal.SIGKILL)
    assert server.wait() == 3
    assert [line["outcome"].split()[0] for line in server.complaints()] == ["recovering", "recovering", "exiting"]
    assert deployment.leftovers() == []
