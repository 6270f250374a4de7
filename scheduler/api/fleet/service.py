"""phalanx.fleet.v1.FleetService."""

import asyncio
import contextlib
import functools
import time
from typing import Any

import grpc

from phalanx import __version__
from phalanx.errors import ConfigError, UnavailableError
from phalanx.net import rpc
from phalanx.net.api_keys import AdminKey, ApiKeys
from phalanx.protos import BLOCK_SIZE, fleet_pb2_grpc
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.changes import ChangeService
from phalanx.scheduler.api.fleet.model_text import ModelText, write_text
from phalanx.scheduler.api.fleet.relayed_call import ReplicaParts
from phalanx.scheduler.api.fleet.session import GatewaySession

_PART_BYTES = 256 << 10
_STATUS_AGE_S = 0.05
_LAST_TOKENS_S = 1
_STATES = {
    "starting": pb.STATE_STARTING,
    "draining": pb.STATE_DRAINING,
    "stopping": pb.STATE_DRAINING,
    "sleeping": pb.STATE_SLEEPING,
}


class FleetService(fleet_pb2_grpc.FleetServiceServicer):
    def __init__(self, parts: ReplicaParts, keys: ApiKeys) -> None:
        self._parts, self._keys = parts, keys
        self._sessions: dict[GatewaySession, asyncio.Event] = {}
        """Each with an event that is set when it has ended."""
        self._packed_text: asyncio.Future[bytes] | None = None
        self._status, self._status_at = pb.Status(), 0.0
        self._first_weights_id = ""
        admin_key = parts.frontend.config.server.admin_key
        self._changes = ChangeService(parts, AdminKey(admin_key), self.announce) if admin_key else None

    def add_to(self, server: rpc.Server) -> None:
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(self, server.grpc)
        server.service_names.append(pb.DESCRIPTOR.services_by_name["FleetService"].full_name)
        if self._changes:
            self._changes.add_to(server)

    def announce(self) -> None:
        """Tells the gateways of a change of state, weights or adapters, without waiting for a heartbeat."""
        self._status_at = 0
        self._first_weights_id = self._first_weights_id or self._weights_id
        for session in self._sessions:
            session.announce()

    async def close(self) -> None:
        """Call this once the last request has ended. A gateway that does not read is not waited for."""
        self._status_at = 0
        for session in self._sessions:
            session.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_TOKENS_S):
                for has_ended in list(self._sessions.values()):
                    await has_ended.wait()

    async def Link(self, _: Any, context: rpc.Context) -> None:
        async with rpc.with_statuses(context):
            session = GatewaySession(self._parts, self._keys, self._read_status, context, self._sessions, self._changes)
            self._sessions[session] = asyncio.Event()
            try:
                await session.run()
            finally:
                self._sessions.pop(session).set()

    async def Describe(self, _: pb.DescribeRequest, context: rpc.Context) -> None:
        async with rpc.with_statuses(context):
            if not self._packed_text:
                self._packed_text = asyncio.ensure_future(asyncio.to_thread(write_text, self._text))
            try:
                packed = await asyncio.shield(self._packed_text)
            except ConfigError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            for start in range(0, len(packed), _PART_BYTES):
                await context.write(pb.DescribeResponse(part=packed[start : start + _PART_BYTES]))

    @functools.cached_property
    def _text(self) -> ModelText:
        model, _, tokenizer = self._parts.door.served()
        return ModelText(self._parts.frontend.config.model, model, tokenizer)

    @property
    def _weights_id(self) -> str:
        """Empty until the model is served."""
        try:
            return self._parts.door.served().placement.weights_id
        except UnavailableError:
            return ""

    @functools.cached_property
    def _identity(self) -> pb.Identity:
        """All but the weights' id."""
        placement = self._parts.door.served().placement
        kernels = "reference" if placement.reference_kernels else "+".join(sorted(set(placement.arithmetic)))
        return pb.Identity(
            served_names=self._text.flags.served_names,
            first_weights_id=self._first_weights_id or placement.weights_id,
            arithmetic=f"{placement.dtype} {kernels}",
            text_id=self._text.id,
            max_model_len=placement.max_model_len,
            max_seqs=placement.limits.max_seqs,
            device=placement.device,
            dtype=placement.dtype,
        )

    def _read_status(self) -> pb.Status:
        """A snapshot looks at every sequence, so the gateways share one."""
        last, faults = self._status, sum(self._parts.counters.faults.values())
        is_same = faults == last.faults and self._parts.door.ready == (last.state == pb.STATE_READY)
        weights_id = self._weights_id
        if is_same and weights_id == last.identity.weights_id and time.monotonic() - self._status_at < _STATUS_AGE_S:
            return last
        snapshot = self._parts.door.snapshot()
        group, load = snapshot.group, snapshot.load
        is_crash = bool(group.last_fault and group.last_fault.request_may_cause)
        self._status = status = pb.Status(
            state=pb.STATE_READY if snapshot.ready else _STATES.get(group.state, pb.STATE_RECOVERING),
            running=load.running,
            waiting=load.waiting,
            waiting_tokens=load.waiting_tokens,
            used_tokens=load.used_blocks * BLOCK_SIZE // load.cache_groups,
            total_tokens=load.total_blocks * BLOCK_SIZE // load.cache_groups,
            shards=len(group.shards),
            faults=faults,
            crashes=last.crashes + is_crash * (faults - last.faults),
            run_id=group.run_id,
            phalanx_version=__version__,
        )
        if weights_id:
            status.identity.CopyFrom(self._identity)
            status.identity.weights_id = weights_id
        self._status_at = time.monotonic()
        return status
