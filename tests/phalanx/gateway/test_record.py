"""Several gateways share a fleet's changes through the replicas' records."""

import asyncio
from unittest import mock

import grpc
import pytest

from phalanx.errors import InvalidRequestError, UnavailableError
from phalanx.gateway.routing.changes import ChangeSubject
from phalanx.protos import FLEET_PROTOCOL, fleet_pb2_grpc
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from tests.phalanx.gateway.made_up_fleet import KEY, generate, run, tokens_of
from tests.phalanx.gateway.remote.rig import until

pytestmark = pytest.mark.slow
FILES = {"/b": "second", "/c": "third", "/a": "digest"}


@pytest.fixture(scope="module")
def served(tiny):
    return load_model(ModelConfig(str(tiny)))


def held_back(gateway):
    return [each.address for each in gateway.fleet.listed if each.missed]


async def half_update(fleet, gateway):
    """Returns an update that one of two replicas has made, and the other replica."""
    quick, slow = fleet.replicas
    for replica in (quick, slow):
        replica.may_update.clear()
    update = asyncio.create_task(gateway.admin.update_weights("/b"))
    await until(lambda: all(replica.under_way for each in fleet.gateways for replica in each.fleet.listed))
    quick.may_update.set()
    await until(lambda: all(each.fleet.changes.latest for each in fleet.gateways))
    return update, slow


def test_a_change_outlasts_its_gateway_and_every_replica_that_made_it(served):
    async def check(fleet, first):
        fleet.files |= FILES
        await first.admin.update_weights("/b")
        await first.admin.load_adapter("tune", "/a")
        await fleet.stop(first)
        (restarted := await fleet.add_replica()).may_update.clear()
        # The new gateway reaches the restarted replica first.
        changed = fleet.replicas.pop(0)
        second = await fleet.add_gateway()
        fleet.replicas.append(changed)
        second.fleet.set_replicas({each.address: "127.0.0.1" for each in fleet.replicas})
        await until(lambda: held_back(second) == [restarted.address])
        assert await asyncio.gather(*(generate(second) for _ in range(8))) == [tokens_of("second")] * 8
        await fleet.kill(changed)
        with pytest.raises(UnavailableError, match="adapter yet"):
            await generate(second, "tune")
        restarted.may_update.set()
        await until(lambda: "tune" in second.names())
        assert await generate(second, "tune") == tokens_of("second", "digest")

        await fleet.stop(second)
        upgraded, old = await fleet.add_replica(weights_id="upgrade"), await fleet.add_replica()
        third = await fleet.add_gateway()
        await until(lambda: old.named and upgraded.named and third.ready_replicas == 3)
        assert [each.weights_ids()[0] for each in fleet.replicas] == ["second", "upgrade", "second"]

    run(check, *served, replicas=1)


def test_a_late_replay_undoes_nothing_even_if_the_later_gateway_has_a_slow_clock(served):
    async def check(fleet, first):
        fleet.files |= FILES
        second = await fleet.add_gateway()
        await first.admin.update_weights("/b")
        await first.admin.load_adapter("tune", "/a")
        replays = [pb.MakeChangeRequest(change=each) for each in first.fleet.changes.latest.values()]
        with mock.patch("time.time_ns", lambda: 1):
            await second.admin.update_weights("/c")
            await second.admin.unload_adapter("tune")
        await fleet.add_replica()
        await until(lambda: first.fleet.listed[0].stamps == first.fleet.listed[1].stamps)
        await asyncio.gather(*(each.link.make_change(replay) for each in first.fleet.listed for replay in replays))
        assert [(each.weights_ids()[0], each.named) for each in fleet.replicas] == [("third", {})] * 2

    run(check, *served, replicas=1)


def test_a_slow_replica_serves_during_an_update_and_finishes_it_without_the_gateway(served):
    async def check(fleet, first):
        fleet.files |= FILES
        second = await fleet.add_gateway()
        update, slow = await half_update(fleet, first)
        assert held_back(first) == held_back(second) == []
        await fleet.stop(first)
        await asyncio.gather(update, return_exceptions=True)
        slow.may_update.set()
        await until(lambda: all(each.stamps for each in second.fleet.listed))
        assert await generate(second) == tokens_of("second")

    run(check, *served)


def test_of_two_updates_at_once_the_later_stands(served):
    async def check(fleet, first):
        fleet.files |= FILES
        second = await fleet.add_gateway()
        earlier, slow = await half_update(fleet, first)
        later = asyncio.create_task(second.admin.update_weights("/c"))
        await until(lambda: [each.value for each in first.fleet.changes.latest.values()] == ["third"])
        slow.may_update.set()
        with pytest.raises(InvalidRequestError, match="A later change"):
            await earlier
        assert [await later, *(each.weights_ids()[0] for each in fleet.replicas)] == ["third"] * 3

    run(check, *served)


def test_replicas_that_found_other_contents_are_held_back_by_every_gateway(served):
    async def check(fleet, first):
        fleet.files |= FILES
        odd = await fleet.add_replica({"/b": "half-written"})
        second = await fleet.add_gateway()
        await until(lambda: first.ready_replicas == 3)
        with pytest.raises(InvalidRequestError, match=f"but not {odd.address}: It finds other contents"):
            await first.admin.update_weights("/b")
        await until(lambda: held_back(first) == held_back(second) == [odd.address])

    run(check, *served)


def test_each_call_may_be_repeated_on_another_gateway(served):
    async def check(fleet, first):
        fleet.files |= FILES
        admins = first.admin, (await fleet.add_gateway()).admin
        assert [await admin.update_weights("/b") for admin in admins] == ["second"] * 2
        for admin in admins:
            await admin.load_adapter("tune", "/a")
        assert await generate(first, "tune") == tokens_of("second", "digest")
        for admin in admins:
            await admin.unload_adapter("tune")
        for admin in admins:
            await admin.sleep()
        for admin in admins:
            await admin.wake_up(frozenset({"weights"}))
        joined = await fleet.add_replica()
        await until(lambda: all(ChangeSubject("sleep") in (each.stamps or ()) for each in first.fleet.listed))
        assert [each.is_asleep for each in fleet.replicas] == [True] * 2
        for admin in admins:
            await admin.wake_up(frozenset({"kv_cache"}))
            assert [each.is_asleep for each in fleet.replicas] == [False] * 2
        assert not joined.named

    run(check, *served, replicas=1)


def test_only_the_admin_key_reads_or_writes_the_record(served):
    async def check(fleet, gateway):
        fleet.files |= FILES
        await gateway.admin.update_weights("/b")
        await gateway.admin.load_adapter("tune", "/a")
        hello = pb.Hello(oldest_protocol=FLEET_PROTOCOL, newest_protocol=FLEET_PROTOCOL, reads_holdings=True)
        change = pb.MakeChangeRequest(change=pb.Change(kind="weights", path="/c", stamp=1 << 63))
        async with grpc.aio.insecure_channel(fleet.replicas[0].address) as channel:
            for key in ("", "wrong", KEY):
                metadata = [("admin-authorization", f"Bearer {key}")] * bool(key)
                await (link := fleet_pb2_grpc.FleetServiceStub(channel).Link(metadata=metadata)).write(
                    pb.LinkRequest(hello=hello)
                )
                told = str(await link.read())
                assert ("tune" in told, "/a" in told, "/b" in told) == (True, key == KEY, key == KEY)
                link.cancel()
            for metadata in ([], [("authorization", "Bearer wrong")]):
                with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
                    await fleet_pb2_grpc.ChangeServiceStub(channel).MakeChange(change, metadata=metadata)
        assert fleet.replicas[0].weights_ids()[0] == "second"

    run(check, *served, replicas=1)
