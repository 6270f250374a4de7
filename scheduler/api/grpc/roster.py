"""phalanx.shard.v1.RosterService, behind `phalanx shards`."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError, InvalidRequestError, UnavailableError
from phalanx.net import rpc
from phalanx.net.addresses import split_address
from phalanx.net.operator_proofs import ProofCheck
from phalanx.net.rpc import Context, with_statuses
from phalanx.protos import shard_pb2 as pb
from phalanx.protos import shard_pb2_grpc
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.runtime.door import Door
from phalanx.scheduler.telemetry.status import describe_group

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["RosterService"].full_name
_POLL_S = 0.05
_ANSWER_S = 10


def add_roster_service(server: rpc.Server, config: ServerConfig, door: Door) -> None:
    """An API key does not open this service, because whoever can add or drain a shard decides where prompts go."""
    server.operators[SERVICE_NAME] = ProofCheck(config.shard_secret)
    shard_pb2_grpc.add_RosterServiceServicer_to_server(RosterService(door), server.grpc)


class RosterService(shard_pb2_grpc.RosterServiceServicer):
    def __init__(self, door: Door) -> None:
        self._door = door

    async def ListShards(self, message: pb.ListShardsRequest, context: Context) -> pb.ListShardsResponse:
        return pb.ListShardsResponse(status_json=json.dumps(describe_group(self._door.snapshot().group)))

    async def AddShard(self, message: pb.AddShardRequest, context: Context) -> pb.AddShardResponse:
        async with with_statuses(context):
            try:
                split_address(address := message.address)
            except ConfigError as error:
                raise InvalidRequestError(str(error)) from None
            is_new = not self._find(address)
            self._door.add_shard(address)
            if problem := await self._wait_until_up(address):
                if is_new:
                    self._door.drain_shard(address)
                raise UnavailableError(f"{address} was not added: {problem.rstrip('.')}.")
        return pb.AddShardResponse()

    async def DrainShard(self, message: pb.DrainShardRequest, context: Context) -> pb.DrainShardResponse:
        async with with_statuses(context):
            self._door.drain_shard(message.address)
            while shard := self._find(message.address):
                if not shard.get("leaving"):
                    raise UnavailableError(f"{message.address} was not drained: {shard.get('problem', 'it was added')}")
                await asyncio.sleep(_POLL_S)
        return pb.DrainShardResponse()

    async def _wait_until_up(self, address: str) -> str:
        """Returns what went wrong, if anything."""
        deadline = time.monotonic() + _ANSWER_S
        while shard := self._find(address):
            if problem := shard.get("problem"):
                return str(problem)
            if shard["state"] not in ("connecting", "lost", "exited", "starting"):
                return ""
            if shard["state"] == "connecting" and time.monotonic() > deadline:
                return f"no shard answered there within {_ANSWER_S} s"
            await asyncio.sleep(_POLL_S)
        return "it was drained meanwhile"

    def _find(self, address: str) -> Mapping[str, Any] | None:
        group = self._door.snapshot().group
        return next((shard for shard in (*group.shards, *group.standbys) if shard["address"] == address), None)
