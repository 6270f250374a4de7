"""Both ends of a link in one process, with no model."""

import asyncio
import contextlib
import time
from unittest import mock

import grpc
import pytest

from phalanx.bench.deployment import reserve_port
from phalanx.gateway.remote import fleet, replica_link
from phalanx.gateway.remote.replica_link import LinkSettings, ReplicaLink
from phalanx.protos import fleet_pb2 as pb
from phalanx.protos import fleet_pb2_grpc
from tests.phalanx.gateway.remote import rig
from tests.phalanx.gateway.remote.rig import until


class Beating(fleet_pb2_grpc.FleetServiceServicer):
    """Answers each message with one, until it is given a status to end with."""

    ending = state = None
    is_silent = False

    async def Link(self, messages, context):
        async for _ in messages:
            if self.ending:
                await context.abort(self.ending, "Goodbye.")
            if not self.is_silent:
                yield pb.LinkResponse(status=pb.Status(state=self.state))


@contextlib.asynccontextmanager
async def linked(timeout_s):
    server, replica, messages, losses = grpc.aio.server(), Beating(), [], []
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(replica, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    link = ReplicaLink(address, "", LinkSettings(timeout_s, lambda: None), messages.append, losses.append)
    running = asyncio.create_task(link.run())
    try:
        await until(lambda: messages)
        yield replica, messages, losses
    finally:
        running.cancel()
        await asyncio.wait([running])
        await server.stop(None)


@pytest.mark.slow
def test_a_gateway_that_was_frozen_blames_no_replica(monkeypatch):
    monkeypatch.setattr(replica_link, "PATIENCE_S", 4)

    async def run():
        async with linked(timeout_s=3) as (replica, messages, losses):
            time.sleep(3.5)  # noqa: ASYNC251
            messages.clear()
            await until(lambda: len(messages) > 1)
            assert not losses
            # The replica gives up on the gateway, and its reason is lost with the connection.
            replica.ending = grpc.StatusCode.UNAVAILABLE
            time.sleep(2.5)  # noqa: ASYNC251
            await until(lambda: losses)
            assert losses[0].is_blameless

    asyncio.run(run())


@pytest.mark.parametrize(("code", "is_blameless"), [("UNAVAILABLE", False), ("DEADLINE_EXCEEDED", True)])
def test_only_a_broken_link_counts_against_a_replica(code, is_blameless):
    async def run():
        async with linked(timeout_s=4) as (replica, messages, losses):
            replica.ending = grpc.StatusCode[code]
            await until(lambda: losses)
            replica.ending = None
            messages.clear()
            await until(lambda: messages)
            return losses[0]

    assert asyncio.run(run())[:2] == ("Goodbye.", is_blameless)


def test_a_replica_may_be_silent_for_longer_while_it_starts(monkeypatch):
    monkeypatch.setattr(replica_link, "_CONNECT_S", 600)
    monkeypatch.setattr(Beating, "state", pb.STATE_STARTING)

    async def run():
        async with linked(timeout_s=0.2) as (replica, _, losses):
            replica.is_silent = True
            await asyncio.sleep(0.5)
            assert not losses

    asyncio.run(run())


def test_an_address_that_never_answers_is_logged_once(monkeypatch):
    monkeypatch.setattr(fleet, "_FIRST_ANSWER_S", 0)
    monkeypatch.setattr(fleet, "log", log := mock.Mock())

    async def run():
        async with rig.linked(f"127.0.0.1:{reserve_port()}") as own:
            await until(lambda: log.warning.called)
            own.fleet._on_loss(own.fleet.snapshot().replicas[0].address, replica_link.Loss("another reason"))

    asyncio.run(run())
    (call,) = log.warning.call_args_list
    assert "Connection refused" in call.args[0]
