"""One tenant cannot take every place that a port has for open or slow requests."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from phalanx.errors import OverloadedError
from phalanx.net import rpc_messages
from phalanx.scheduler.api.http.acceptor import Acceptor

LIMIT, PLACES = 64, 16


def test_a_tenant_leaves_connections_for_the_next():
    async def whole_body():
        return {"type": "http.request"}

    async def scenario():
        listener, accepted = socket.create_server(("127.0.0.1", 0)), asyncio.Queue()

        async def serve(connection):
            with connection:
                accepted.put_nowait({"client": connection.getpeername(), "server": connection.getsockname()})
                await asyncio.Future()

        async def take_all(tenant, stack):
            for count in range(LIMIT):
                stack.enter_context(socket.create_connection(listener.getsockname()))
                try:
                    await stack.enter_context(acceptor.for_request(await accepted.get(), whole_body, tenant))()
                except OverloadedError:
                    return count

        acceptor, taken = Acceptor(listener, LIMIT, serve), []
        running = asyncio.create_task(acceptor.run())
        for tenants in (["alice", "bob"], ["alice"], [""]):
            with contextlib.ExitStack() as stack:
                taken.append([await take_all(tenant, stack) for tenant in tenants])
        running.cancel()
        return taken

    assert asyncio.run(scenario()) == [[14, 2], [14], [PLACES]]


def test_a_tenant_has_a_place_for_a_slow_grpc_request_whatever_another_holds(monkeypatch):
    monkeypatch.setattr(rpc_messages, "_PROMPT_S", 0.001)

    async def scenario():
        arrivals, arrived = rpc_messages.Arrivals(60), asyncio.Event()

        def send(tenant):
            return asyncio.create_task(arrivals.read(SimpleNamespace(read=arrived.wait), tenant))

        for tenant, places in (("alice", 16), ("bob", 1)):
            refused, waiting = await asyncio.wait(
                [send(tenant) for _ in range(places + 1)], return_when="FIRST_COMPLETED"
            )
            with pytest.raises(OverloadedError):
                refused.pop().result()
            assert len(waiting) == places

    asyncio.run(scenario())
