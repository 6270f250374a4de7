"""Adapters, updates, sleep and pooling through a gateway, on replicas that are made up."""

import asyncio
from dataclasses import replace

import pytest

from phalanx.errors import InvalidRequestError, NotFoundError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.formats.sentence_model import Pooling
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.frontend.pooler import PoolOptions
from phalanx.scheduler.loading import load_model
from tests.phalanx.gateway.made_up_fleet import CONTEXT, generate, run, tokens_of
from tests.phalanx.gateway.remote.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tiny):
    return load_model(ModelConfig(str(tiny)))


async def open_stream(fleet, gateway, model=None):
    """Returns a call that has had one token, and its replica. The fleet is left paused."""
    fleet.pause()
    call = generate(gateway, model)
    await until(lambda: any(replica.open for replica in fleet.replicas))
    (replica,) = [replica for replica in fleet.replicas if replica.open]
    replica.step()
    await asyncio.gather(*(each.refresh() for each in gateway.fleet.listed))
    return call, replica


def states(gateway):
    return {each["address"]: (each["state"], each["reason"]) for each in gateway.status()["replicas"]}


def test_a_call_keeps_its_weights_through_an_update_and_a_kill(served):
    async def check(fleet, gateway):
        fleet.files |= {"b": "second", "c": "third"}
        moved, replica = await open_stream(fleet, gateway)
        late = generate(gateway, prepared=(prepared := asyncio.Event()))
        await until(lambda: gateway.open_calls == 2)
        with pytest.raises(InvalidRequestError, match=r"^There is nothing in nowhere"):
            await gateway.admin.update_weights("nowhere")
        assert await gateway.admin.update_weights("b") == "second"
        await fleet.kill(replica)
        fleet.pause(False)
        assert await asyncio.gather(moved, generate(gateway)) == [tokens_of("first"), tokens_of("second")]
        assert await generate(gateway, weights_id="first") == tokens_of("first")

        further = asyncio.create_task(gateway.admin.update_weights("c"))
        assert await generate(gateway) == tokens_of("second")
        prepared.set()
        assert (await late, await further) == (tokens_of("first"), "third")
        await until(lambda: fleet.replicas[0].weights_ids() == ["third"])
        await gateway.fleet.listed[0].refresh()
        with pytest.raises(NotFoundError, match="needs the weights first"):
            await generate(gateway, weights_id="first")
        await until(lambda: gateway.versions.update() or len(gateway.fleet.versions) == 1)
        gateway.fleet.set_replicas({})
        await until(lambda: not fleet.replicas[0].leases.total())

    run(check, *served)


def test_a_call_goes_only_where_its_adapter_is_and_keeps_it_when_the_name_is_reused(served):
    async def check(fleet, gateway):
        fleet.files |= {"a": "digest-a", "b": "digest-b"}
        await fleet.replicas[1].load_adapter("lone", "b")
        await gateway.admin.load_adapter("tune", "a")
        assert gateway.names() == ["m", "lone", "tune"]
        assert (
            await asyncio.gather(*(generate(gateway, "lone") for _ in range(8))) == [tokens_of("first", "digest-b")] * 8
        )
        for name in ("tune", "m"):
            with pytest.raises(InvalidRequestError, match=f"name.? '{name}'"):
                await gateway.admin.load_adapter(name, "b")

        moved, replica = await open_stream(fleet, gateway, "tune")
        await gateway.admin.load_adapter("tune", "b", replace=True)
        await fleet.kill(replica)
        fleet.pause(False)
        assert await generate(gateway, "tune") == tokens_of("first", "digest-b")
        assert await moved == tokens_of("first", "digest-a")
        (link,) = gateway.fleet.listed
        while link.holdings.retired_adapters:
            await link.refresh()
        await gateway.admin.unload_adapter("tune")
        for call in (generate(gateway, "tune"), gateway.admin.unload_adapter("tuned")):
            with pytest.raises(NotFoundError, match="'tune"):
                await call

    run(check, *served)


def test_the_adapter_that_came_with_the_model_needs_no_name(served):
    async def check(_, gateway):
        assert await generate(gateway, "m") == tokens_of("first", "own")

    run(check, replace(served[0], adapter=Adapter("m", "own", ())), served[1], replicas=1)


def test_a_replica_that_joins_takes_no_calls_until_it_has_caught_up(served):
    async def check(fleet, gateway):
        fleet.files |= {"b": "second", "a": "digest", "gone": "other"}
        await gateway.admin.update_weights("b")
        for name in ("a", "gone"):
            await gateway.admin.load_adapter(name, name)
        del fleet.files["gone"]
        await fleet.kill(fleet.replicas[0])
        (joined := await fleet.add_replica()).may_update.clear()
        await until(lambda: "catching up" in str(states(gateway)[joined.address]))
        waiting = generate(gateway, "a")
        await until(lambda: gateway.versions.waiting or waiting.done())
        joined.may_update.set()
        assert (await waiting, list(joined.named)) == (tokens_of("second", "digest"), ["a"])

        overwritten = await fleet.add_replica(fleet.files | {"b": "half-written"})
        upgraded = await fleet.add_replica(weights_id="upgrade")
        await until(lambda: overwritten.weights_ids() == ["half-written"] and gateway.ready_replicas == 2)
        await asyncio.gather(*(replica.refresh() for replica in gateway.fleet.listed))
        assert [states(gateway)[each.address][0] for each in (overwritten, upgraded)] == ["starting", "ready"]
        assert upgraded.weights_ids() == ["upgrade"]

        fleet.files["c"] = "third"
        with pytest.raises(InvalidRequestError, match=f"2 of 3 replicas changed, but not {overwritten.address}"):
            await gateway.admin.update_weights("c")
        overwritten.files["c"] = "third"
        await until(lambda: gateway.ready_replicas == 3)
        assert {replica.weights_ids()[0] for replica in fleet.replicas} == {"third"}

    run(check, *served, replicas=1)


def test_a_group_that_finds_changed_files_is_no_upgrade(served):
    async def check(fleet, gateway):
        fleet.files["b"] = "second"
        await gateway.admin.update_weights("b")
        restarted = await fleet.add_replica(weights_id="overwritten")
        await until(lambda: gateway.ready_replicas == 2)
        assert restarted.weights_ids()[0] == "second"

    run(check, *served, replicas=1, takes_upgrades=False)


def test_a_replica_with_another_key_stops_a_change_before_it_begins(served):
    async def check(fleet, gateway):
        fleet.files["b"] = "second"
        for key in ("another", None):
            odd = await fleet.add_replica(key=key)
            await until(lambda: gateway.ready_replicas == 2)
            with pytest.raises(InvalidRequestError, match=f"{odd.address} lacks this gateway's --admin-key"):
                await gateway.admin.update_weights("b")
            await fleet.kill(odd)
        assert fleet.replicas[0].weights_ids() == ["first"]

    run(check, *served, replicas=1)


def test_a_fleet_sleeps_once_its_streams_have_ended_and_so_does_a_replica_that_joins(served):
    async def check(fleet, gateway):
        call, _ = await open_stream(fleet, gateway)
        sleeping = asyncio.create_task(gateway.admin.sleep())
        await until(lambda: gateway.state == "sleeping")
        assert not any(replica.is_asleep for replica in fleet.replicas)
        fleet.pause(False)
        assert (await call, await sleeping, await gateway.admin.is_sleeping()) == (tokens_of("first"), None, True)
        await gateway.admin.wake_up(frozenset({"weights"}))
        joined = await fleet.add_replica()
        await until(lambda: states(gateway)[joined.address][0] == "sleeping")
        with pytest.raises(UnavailableError, match="asleep"):
            await generate(gateway)
        await gateway.admin.wake_up(frozenset({"kv_cache"}))
        assert (gateway.ready_replicas, await gateway.admin.is_sleeping()) == (3, False)

        kept, _ = await open_stream(fleet, gateway)
        await gateway.admin.sleep(mode="keep")
        await gateway.admin.wake_up()
        fleet.pause(False)
        assert await kept == tokens_of("first")
        aborted, _ = await open_stream(fleet, gateway)
        await gateway.admin.sleep(mode="abort")
        with pytest.raises(UnavailableError, match="put to sleep"):
            await aborted

    run(check, *served)


def test_only_the_unfinished_inputs_of_a_pooling_call_move(served):
    async def embed(gateway, inputs):
        frontend = await gateway.choose_when_ready()
        with frontend.call_log.open("grpc", "test", (), generates=True) as record:
            call = await frontend.pooler.to_embed(record, frontend.hold(), inputs, PoolOptions())
            async with frontend.pooler.run(call) as vectors:
                return [list(vector) for vector in vectors]

    async def check(fleet, gateway):
        fleet.pause()
        call = asyncio.create_task(embed(gateway, [[length] * length for length in range(1, CONTEXT + 1)]))
        await until(lambda: sum(len(replica.open) for replica in fleet.replicas) == CONTEXT)
        finished, lost = fleet.replicas
        spare = await fleet.add_replica()
        left = len(lost.open)
        finished.step()
        await until(lambda: gateway.status()["requests"]["running"] == left and gateway.ready_replicas == 3)
        for replica in (finished, lost):
            await fleet.kill(replica)
        assert await call == [[length, length - 1, 0] for length in range(1, CONTEXT + 1)]
        assert 0 < len(spare.pooled) == left < CONTEXT

    run(check, replace(served[0], pooling=Pooling("embed", 3, ("lasttoken",))), served[1])
