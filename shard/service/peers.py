"""Watches the network between shards, which the scheduler's own streams do not cross."""

import asyncio
import contextlib
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.net.shard_identity import ShardIdentity, shard_channel
from phalanx.protos import CHANNEL_OPTIONS


class PeerWatch:
    """A peer counts only once it has answered: the scheduler's name for it may mean nothing from here."""

    def __init__(self, peers: Sequence[str], rank: int, interval_s: float, identity: ShardIdentity | None) -> None:
        self._identity = identity
        self._interval_s = interval_s
        self._known: set[int] = set()
        self._fresh: set[int] = set()
        own_host = peers[rank].rpartition(":")[0]
        self._probes = [
            asyncio.create_task(self._probe(other, address))
            for other, address in enumerate(peers)
            if address.rpartition(":")[0] != own_host
        ]

    def unreachable(self) -> list[int]:
        """The ranks that have not answered since the last call."""
        self._known |= self._fresh
        silent, self._fresh = self._known - self._fresh, set()
        return sorted(silent)

    def stop(self) -> None:
        for probe in self._probes:
            probe.cancel()

    async def _probe(self, rank: int, address: str) -> None:
        while True:
            async with shard_channel(address, self._identity, CHANNEL_OPTIONS) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check
                with contextlib.suppress(grpc.RpcError):
                    while True:
                        await check(health_pb2.HealthCheckRequest(), timeout=10 * self._interval_s)
                        self._fresh.add(rank)
                        await asyncio.sleep(self._interval_s)
            await asyncio.sleep(self._interval_s)
