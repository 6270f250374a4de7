import asyncio
import select
import socket
import time

import grpc
import pytest

from phalanx.net import event_loop
from phalanx.protos import CHANNEL_OPTIONS


async def turns_to_clear_the_backlog():
    """After 200 calls have ended while the loop was busy."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{silent.getsockname()[1]}", CHANNEL_OPTIONS) as channel:
            calls = [channel.unary_unary("/a/b")(b"", timeout=0.5) for _ in range(200)]
            await asyncio.sleep(0)
            time.sleep(1)  # noqa: ASYNC251
            await asyncio.gather(*(call.code() for call in calls))
            watched, turns = list(asyncio.get_running_loop()._selector.get_map()), 0
            while select.select(watched, [], [], 0)[0]:
                await asyncio.sleep(0)
                turns += 1
            return turns


def test_a_burst_of_calls_leaves_no_backlog_for_later_ones_to_wait_behind():
    if asyncio.run(turns_to_clear_the_backlog()) < 10:
        pytest.skip("This grpcio keeps up on asyncio's own loop.")
    assert event_loop.run(turns_to_clear_the_backlog()) < 10
