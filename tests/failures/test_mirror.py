"""The KV mirror and held weights between real processes. `test_bench.py` has the faults at each moment."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from phalanx.bench.deployment import reserve_port, wait_for
from phalanx.bench.faults.streams import Streams, long_calls, undisturbed
from tests.failures.held import held_files, holds_weights

CALLS = long_calls(3, shared=40, own=30, max_tokens=800)


def mirror_files(pid):
    return [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "memfd:phalanx-mirror" in os.path.realpath(fd)]


def survive(server, judge, disturb):
    epoch = server.wait_serving()["epoch"]
    with Streams(server, CALLS, repeat=True) as streams:
        streams.wait_for_tokens(20)
        disturb()
        resumed = server.logged(lifecycle="resume", epoch=epoch + 1)
        counts = judge(streams.finish())
    assert (counts["failed"], counts["changed"]) == (0, 0)
    return resumed


def test_by_default_serve_has_a_standby_and_its_cache_outlives_every_other_process(deployment, tiny):
    del deployment.environment["PHALANX_STANDBY"]
    server = deployment.serve(tiny, "-tp", 2)
    assert len(server.wait_serving(standbys=1)["standbys"]) == 1
    with server.client() as client:
        before = client.generate([9] * 40, max_tokens=9, temperature=0, logprobs=1)
        judge, weights = undisturbed(server, CALLS), held_files(server)
        resumed = survive(server, judge, lambda: [each.kill() for each in psutil.Process(server.pid).children()])
        after = client.generate([9] * 40, max_tokens=9, temperature=0, logprobs=1)
    assert resumed["recomputed_tokens"] == 0 < resumed["kept_tokens"]
    assert held_files(server) == weights
    assert (after.usage.cached_tokens, after.logprobs) == (32, before.logprobs)
    status = server.status()
    (entry,) = (entry for entry in status["timeline"] if entry["event"] == "resumed")
    assert (entry["phases_s"], entry["kept_tokens"]) == (resumed["phases_s"], resumed["kept_tokens"])
    assert 0 < status["kv_mirror_blocks"]["used"] < status["kv_mirror_blocks"]["total"]
    # The cache could take gigabytes.
    assert 0 < sum(512 * file.stat().st_blocks for file in mirror_files(server.pid)) < 16 << 20
    server.popen.terminate()
    assert (server.wait(), deployment.leftovers()) == (0, [])


@pytest.mark.slow
def test_shards_keep_it_while_one_of_them_lives_and_free_it_when_the_scheduler_is_gone(deployment, tiny):
    addresses = [f"127.0.0.1:{reserve_port()}" for _ in range(2)]
    shards = list(map(deployment.shard, addresses))
    server = deployment.scheduler(tiny, addresses, "--scheduler-timeout", 8)
    server.wait_serving()
    judge, weights = undisturbed(server, CALLS), held_files(server)

    def restart(*ranks):
        for rank in ranks:
            os.killpg(shards[rank].pid, signal.SIGKILL)
            shards[rank].wait()
        for rank in ranks:
            shards[rank] = deployment.shard(addresses[rank])

    assert not mirror_files(server.pid)
    for rank in (0, 1):
        resumed = survive(server, judge, lambda: restart(rank))  # noqa: B023
        assert resumed["recomputed_tokens"] == 0 < resumed["kept_tokens"]
        assert held_files(server) == weights
    resumed = survive(server, judge, lambda: restart(0, 1))
    assert held_files(server) != weights
    assert resumed["kept_tokens"] == 0 < resumed["recomputed_tokens"]
    assert "every holder" in server.logged(lifecycle="cache_lost")["event"]

    holders = [pid for shard in shards for pid in (shard.pid, psutil.Process(shard.pid).children()[0].pid)]
    assert all(map(mirror_files, holders))
    assert [holds_weights(pid) for pid in (server.pid, *holders)] == [False, True, False, True, False]
    server.popen.kill()
    wait_for(lambda: not any(map(mirror_files, holders)), "the mirror to be freed")
    wait_for(lambda: not any(map(holds_weights, holders)), "the weights to be let go")
