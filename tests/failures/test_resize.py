"""Real shards that come and go, and `phalanx shards`."""

import json
import signal
import subprocess
import sys
import urllib.request

import grpc
import pytest

from phalanx.bench.deployment import reserve_port
from phalanx.bench.faults import resize
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.setting import Bench, Setting
from phalanx.bench.faults.streams import Streams, long_calls
from phalanx.client import Client
from phalanx.protos import shard_pb2 as pb
from phalanx.protos.shard_pb2_grpc import RosterServiceStub
from tests.commands import shard_address


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("loss", [("3 to 2", False), ("2 to 1", False), ("1 to 2", True), ("2 to 3", True)]),
        pytest.param("replace", [("3 to 3", True)] * 3, marks=pytest.mark.large),
    ],
)
def test_streams_equal_those_of_one_shard(tiny, case, changes):
    *rows, total = resize.table(Bench(Setting(only=case), str(tiny), None))
    assert [(row["shards"], row["planned"], row["problems"]) for row in rows] == [(*each, []) for each in changes]
    assert (total["problems"], total["changed"]) == ([], 0)


@pytest.mark.large
def test_a_short_soak(tiny):
    *_, total = resize.soak(Bench(Setting(runs=3, seed=1), str(tiny), None))
    assert (total["problems"], total["changed"]) == ([], 0)
    assert total["planned"] >= 3 <= total["faults"] + 1


def _metrics(server):
    with urllib.request.urlopen(f"http://{server.address('http')}/metrics") as response:
        lines = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line.startswith("phalanx_")]
    return {name.replace(f'model_name="{server.status()["model"]}"', ""): float(value) for name, value in lines}


@pytest.mark.slow
def test_what_an_operator_sees_and_does(tiny):
    calls = long_calls(2, shared=32, own=100, max_tokens=200)
    with FaultyDeployment() as deployment:
        # A KV head's block takes 3 KiB, and ranks hold one head, then two, then three.
        replica = resize.Replica(
            deployment, str(tiny), calls, "--kv-cache-memory-bytes", 90 * 3072, "--max-model-len", 400
        )
        server, (first, second, third) = replica.server, replica.members()

        def refusal(*words):
            result = replica.command(*words)
            assert result.returncode == 1
            return result.stderr

        with Streams(server, calls, repeat=True) as streams:
            streams.wait_for_tokens()
            replica.end(second, signal.SIGTERM)
            status = replica.wait_size(2)
            assert (status["degraded"], status["full_size"], status["kv_blocks"]["total"]) == (True, 3, 45)
            (missing,) = status["missing"]
            assert (missing["rank"], missing["address"], missing["reason"]) == (1, second, "it was told to stop")
            assert server.logged(missing_rank=1)["event"].startswith(f"Rank 1 ({second}) is missing: it was told to")
            assert "Degraded: 2 of 3 shards.\n\nRank 1 (" in replica.command("list").stdout
            expected = {"phalanx_degraded{}": 1, "phalanx_shards{}": 2, "phalanx_ready{}": 1}
            expected |= {'phalanx_rank_missing{,rank="1"}': 1, 'phalanx_rank_missing{,rank="2"}': 0}
            assert expected.items() <= _metrics(server).items()
            with server.client() as client:
                assert client.model_info().tensor_parallel_size == 2

            assert replica.command("drain", first).returncode == 0
            assert (replica.members(), server.status()["kv_blocks"]["total"]) == ([third], 30)
            assert "the group needs 1; add a shard first" in refusal("drain", third)
            assert f"There is no shard {first}; the scheduler has {second}, {third}" in refusal("drain", first)
            assert "is not an address" in refusal("add", "nowhere")
            assert not server.complaints()
            assert f"it is attached already, as {third}" in refusal("add", third.replace("127.0.0.1", "localhost"))

            assert first in json.dumps(json.loads(replica.command("add", first, "--json").stdout))
            replica.start(second)
            status = replica.wait_size(3)
            counts = replica.judge(streams.finish())
        assert (counts["failed"], counts["changed"], status["missing"], status["standbys"]) == (0, 0, [], [])
        assert not deployment.crash_reports()
        metrics = _metrics(server)
        assert not any(value for name, value in metrics.items() if name.startswith("phalanx_faults_total"))
        assert metrics["phalanx_planned_changes_total{}"] == status["epoch"] - 1


def test_only_the_shard_secret_opens_the_roster(deployment, tiny):
    address, secret = shard_address(deployment.shard()), deployment.environment["PHALANX_SHARD_SECRET"]
    keyed = deployment.scheduler(tiny, [address], "--api-key", "key")
    del deployment.environment["PHALANX_SHARD_SECRET"]
    secretless = deployment.scheduler(tiny, [f"127.0.0.1:{reserve_port()}"])

    def add(server, bearer):
        metadata = [("authorization", f"Bearer {bearer}")] if bearer else []
        with grpc.insecure_channel(server.address("grpc")) as channel, pytest.raises(grpc.RpcError) as raised:
            RosterServiceStub(channel).AddShard(pb.AddShardRequest(address="127.0.0.1:1"), 20, metadata)
        assert (raised.value.code(), server.status()["standbys"]) == (grpc.StatusCode.UNAUTHENTICATED, [])
        return raised.value.details()

    assert "an API key will not do" in add(keyed, "key")
    assert "an API key will not do" in add(keyed, "")
    assert "has no shard secret" in add(secretless, "")
    assert "has no shard secret" in add(secretless, secret)
    command = [sys.executable, "-m", "phalanx", "shards", "list", "--address", keyed.address("grpc")]
    assert "needs the shard secret" in subprocess.run(command, capture_output=True, text=True).stderr
    assert address in subprocess.run([*command, "--shard-secret", secret], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_a_stream_that_fails_over_to_a_replica_of_another_size_keeps_its_tokens(deployment, tiny):
    servers = [deployment.serve(tiny, "-tp", size) for size in (2, 1)]
    for server in servers:
        server.wait_serving()
    settings = {"max_tokens": 4000, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 0}
    with Client([server.address("grpc") for server in servers]) as client:
        parts = []
        for part in client.stream("Once", **settings):
            if not parts:
                (lost,) = [server for server in servers if server.status()["generated_tokens"]]
                lost.popen.kill()
            parts.append(part)
        (other,) = {*servers} - {lost}
        assert 0 < other.status()["generated_tokens"] < 4000
        whole = client.generate("Once", **settings)
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert [entry for part in parts for entry in part.logprobs] == list(whole.logprobs)
