"""Shards that run as services of their own."""

import asyncio
import os
import signal

import grpc
import pytest

from phalanx.bench.deployment import SHARD_SECRET, reserve_port
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.protos import shard_pb2 as pb
from phalanx.protos.shard_pb2_grpc import ShardServiceStub
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.events import Lost
from phalanx.scheduler.runtime.link import Endpoint, Link
from tests.commands import channel_to_shard, shard_address
from tests.failures.held import held_files

CALLS = varied_calls(5, max_tokens=200)


@pytest.mark.slow
def test_a_shard_has_one_scheduler_at_a_time_and_outlives_it(deployment, tiny):
    shards = [deployment.shard(), deployment.shard()]
    addresses = list(map(shard_address, shards))
    first = deployment.scheduler(tiny, addresses, "--step-timeout", 100)
    first.wait_serving()
    judge, workers = undisturbed(first, CALLS), [first.worker(0), first.worker(1)]
    weights = held_files(first)

    intruder = deployment.scheduler(tiny, addresses)
    assert intruder.wait() == 1
    assert "another scheduler is using it" in intruder.complaints()[0]["event"]
    with channel_to_shard(addresses[0]) as channel, pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        next(ShardServiceStub(channel).Step(iter([pb.StepRequest()])))
    assert (first.status()["epoch"], first.complaints()) == (1, [])

    stuck = deployment.inject("hang", 1)
    with Streams(first, CALLS):
        deployment.struck_at(stuck)
        first.popen.kill()
    second = deployment.scheduler(tiny, addresses, "--scheduler-timeout", 3000)
    second.wait_serving()
    assert second.worker(0) == workers[0]
    assert second.worker(1) != workers[1]
    assert held_files(second) == weights
    with Streams(second, CALLS) as streams:
        assert judge(streams.finish()) == {"requests": 5, "failed": 0, "changed": 0}

    second.popen.send_signal(signal.SIGSTOP)
    # Each shard gets the rank whose weights it has, whatever the order of the addresses.
    third = deployment.scheduler(tiny, addresses[::-1], "--on-failure", "exit", "--scheduler-timeout", 4)
    assert [shard["address"] for shard in third.wait_serving()["shards"]] == addresses
    second.popen.send_signal(signal.SIGCONT)
    assert second.wait() == 3
    assert any("another scheduler took it over" in line["event"] for line in second.complaints())
    with Streams(third, CALLS) as streams:
        assert judge(streams.finish()) == {"requests": 5, "failed": 0, "changed": 0}
    assert (third.status()["epoch"], third.complaints(), held_files(third)) == (1, [], weights)

    third.popen.send_signal(signal.SIGSTOP)
    for shard in shards:
        shard.logged(reason="it was silent for 4 s")
    third.popen.send_signal(signal.SIGCONT)
    assert third.wait() == 3
    for shard in shards:
        shard.popen.terminate()
    assert [shard.wait() for shard in shards] == [0, 0]
    assert shards[0].complaints() == deployment.leftovers() == []


class Bidder:
    """A scheduler that is only its link."""

    def __init__(self, address, run_id, started_at, heartbeat_timeout_s=600):
        self._events = asyncio.Queue()
        config = RecoveryConfig(heartbeat_timeout_s=heartbeat_timeout_s, scheduler_timeout_s=600)
        epoch, run = pb.Epoch(run_id=run_id, number=1), pb.Attach(started_at=started_at)
        self.link = Link(0, Endpoint(address, SHARD_SECRET), config, epoch, run, self._events.put_nowait, print)
        self.task = asyncio.create_task(self.link.run())

    async def hears(self, is_awaited=lambda event: True):
        while not is_awaited(event := await self._events.get()):
            pass
        return event

    async def loses(self):
        return await self.hears(lambda event: isinstance(event, Lost))


def test_of_two_live_schedulers_the_earlier_gets_a_shard_and_a_silent_one_never_gets_it_back(deployment):
    address = shard_address(deployment.shard())

    async def bid():
        later = Bidder(address, "later", 2)
        await later.hears()
        earlier = Bidder(address, "earlier", 1, heartbeat_timeout_s=0.5)
        await later.hears(lambda event: event.response.challenge)
        refusal = await Bidder(address, "latest", 3).loses()
        assert "another scheduler is using it" in refusal.detail and not refusal.is_replaced
        # The later one has answered both challenges. It leaves, as if another shard had refused it.
        assert not earlier.task.done()
        later.task.cancel()
        assert not isinstance(await earlier.hears(), Lost)

        earlier.link.commands.put_nowait = lambda answer: None
        successor = Bidder(address, "successor", 4)
        assert not isinstance(await successor.hears(), Lost)
        assert (await earlier.loses()).is_replaced
        successor.task.cancel()
        await asyncio.wait([successor.task])
        assert (await Bidder(address, "earlier", 1).hears()).is_replaced

    asyncio.run(asyncio.wait_for(bid(), 120))


def test_a_shard_of_another_version_is_refused(deployment):
    attach = pb.ControlRequest(epoch={"run_id": "run"}, attach={"version": "0.0.0", "heartbeat_interval_s": 1})
    with channel_to_shard(shard_address(deployment.shard())) as channel, pytest.raises(grpc.RpcError) as caught:
        next(ShardServiceStub(channel).Control(iter([attach])))
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "the scheduler 0.0.0" in caught.value.details()


@pytest.mark.slow
def test_any_start_order_standbys_and_a_shard_that_wakes_late(deployment, tiny):
    addresses = [f"127.0.0.1:{reserve_port()}" for _ in range(2)]
    # Gloo, whose abandoned collectives can still write when their peer wakes.
    standby = shard_address(deployment.shard())
    server = deployment.scheduler(tiny, [*addresses, standby], "-tp", 2, "--kernels", "reference")
    server.logged(event="Rank 1 is connecting")
    shards = {address: deployment.shard(address) for address in addresses}
    members = server.wait_serving(standbys=1)["shards"]
    calls = varied_calls(1, max_tokens=300)
    judge = undisturbed(server, calls)

    rank = next(shard["rank"] for shard in members if shard["address"] in shards)
    sleeper = shards[members[rank]["address"]]
    with Streams(server, calls, repeat=True) as streams:
        streams.wait_for_tokens(2)
        os.killpg(sleeper.pid, signal.SIGSTOP)
        assert server.wait_serving(2)["shards"][rank]["address"] != members[rank]["address"]
        os.killpg(sleeper.pid, signal.SIGCONT)
        status = server.wait_serving(standbys=1)
        seen = streams.finish()
    assert (status["epoch"], status["standbys"][0]["address"]) == (2, members[rank]["address"])
    # The reference kernels are not batch-invariant, so the tokens may differ.
    assert judge(seen)["failed"] == 0
    assert {len(stream.token_ids) for stream in seen} == {300}
