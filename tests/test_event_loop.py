import asyncio
import select

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx import event_loop, rpc


def test_a_burst_of_calls_leaves_no_backlog_for_later_ones_to_wait_behind():
    async def turns_to_clear_the_backlog():
        server = rpc.Server("127.0.0.1", 0, "test", "--port")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            await asyncio.gather(*(check(health_pb2.HealthCheckRequest()) for _ in range(300)))
            watched, turns = list(asyncio.get_running_loop()._selector.get_map()), 0
            while select.select(watched, [], [], 0)[0]:
                await asyncio.sleep(0)
                turns += 1
        await server.grpc.stop(None)
        return turns

    if asyncio.run(turns_to_clear_the_backlog()) < 10:
        pytest.skip("This grpcio keeps up on asyncio's own loop.")
    assert event_loop.run(turns_to_clear_the_backlog()) < 10
