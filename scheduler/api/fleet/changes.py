"""phalanx.fleet.v1.ChangeService, and a replica's record of the changes that gateways have made on it.

Each gateway with the admin key reads every replica's record, and so learns the fleet's latest changes.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from phalanx.errors import InvalidRequestError, NotFoundError, UnauthenticatedError, require
from phalanx.net import rpc
from phalanx.net.api_keys import AdminKey
from phalanx.protos import fleet_pb2 as pb
from phalanx.protos import fleet_pb2_grpc
from phalanx.scheduler.api.admin import CheckedAdmin
from phalanx.scheduler.api.fleet.relayed_call import ReplicaParts
from phalanx.scheduler.api.grpc.records import recorded

K = TypeVar("K")

ADMIN_HEADER = "admin-authorization"
KINDS = ("sleep", "weights", "adapter")
_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["ChangeService"].full_name
_MOST_UNLOADS = 1024


def without_old_unloads(changes: Mapping[K, pb.Change]) -> dict[K, pb.Change]:
    """Each name that was ever unloaded would otherwise stay in a record."""
    unloads = [key for key, each in changes.items() if each.kind == "adapter" and not each.value]
    old = set(sorted(unloads, key=lambda key: changes[key].stamp)[:-_MOST_UNLOADS])
    return {key: each for key, each in changes.items() if key not in old}


def other_contents(path: str) -> InvalidRequestError:
    return InvalidRequestError(f"It finds other contents in {path!r} than the other replicas did.")


class ChangeService(fleet_pb2_grpc.ChangeServiceServicer):
    def __init__(self, parts: ReplicaParts, key: AdminKey, on_record: Callable[[], None]) -> None:
        self.record = pb.Record()
        """Replaced at each change."""
        self._parts, self._key, self._on_record = parts, key, on_record
        self._admin = CheckedAdmin(parts.door.admin)
        self._made: dict[tuple[str, str], pb.Change] = {}
        self._tasks: dict[asyncio.Task[None], pb.MakeChangeRequest] = {}
        self._turns = {kind: asyncio.Lock() for kind in KINDS}

    def add_to(self, server: rpc.Server) -> None:
        server.admin_services[_SERVICE_NAME] = self._key
        server.service_names.append(_SERVICE_NAME)
        fleet_pb2_grpc.add_ChangeServiceServicer_to_server(self, server.grpc)

    def may_read(self, metadata: Mapping[str, str | bytes]) -> bool:
        """Whether a link may have the record, whose paths are no business of a tenant's."""
        with contextlib.suppress(UnauthenticatedError):
            self._key.check(str(metadata.get(ADMIN_HEADER, "")))
            return True
        return False

    async def MakeChange(self, request: pb.MakeChangeRequest, context: rpc.Context) -> pb.MakeChangeResponse:
        async with recorded(self._parts.frontend.call_log, f"/{_SERVICE_NAME}/MakeChange", context, request):
            require(request.change.kind in KINDS, "kind", f"{request.change.kind!r:.40}", "sleep, weights or adapter")
            self._tasks[task := asyncio.create_task(self._make_in_turn(request))] = request
            task.add_done_callback(self._on_done)
            self._publish()
            await asyncio.shield(task)
        return pb.MakeChangeResponse()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        # Nobody else reads the error if the gateway has left.
        task.cancelled() or task.exception()
        self._publish()

    def _publish(self) -> None:
        self._made = without_old_unloads(self._made)
        under_way = [each.change for each in self._tasks.values() if each.is_on_time]
        self.record = pb.Record(made=self._made.values(), under_way=under_way)
        self._on_record()

    async def _make_in_turn(self, request: pb.MakeChangeRequest) -> None:
        (change := pb.Change()).CopyFrom(request.change)
        async with self._turns[change.kind]:
            if (latest := self._made.get(key := (change.kind, change.name))) and latest.stamp >= change.stamp:
                return
            try:
                value = await self._make(request)
                if change.value and value != change.value:
                    raise other_contents(change.path)
            except InvalidRequestError:
                if change.kind == "adapter" and change.value:
                    # Calls find an adapter by its digest, so without this one the replica can serve all the others.
                    await self._unload(change.name)
                    self._made[key] = change
                raise
            change.value, self._made[key] = value, change

    async def _make(self, request: pb.MakeChangeRequest) -> str:
        """Returns the value that the replica has afterwards. It reads no path for a value that it has already."""
        change, door = request.change, self._parts.door
        if change.kind == "weights":
            if change.value == door.served().placement.weights_id:
                return change.value
            return await self._admin.update_weights(change.path, "")
        if change.kind == "sleep" and change.value:
            await self._admin.sleep(request.sleep_level or 1, request.sleep_mode or "keep")
        elif change.kind == "sleep":
            await self._admin.wake_up(())
        elif not change.path:
            await self._unload(change.name)
        elif not (adapter := door.adapters().get(change.name)) or adapter.digest != change.value:
            await self._admin.load_adapter(change.name, change.path, True, "")
            return adapter.digest if (adapter := door.adapters().get(change.name)) else ""
        return change.value

    async def _unload(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            await self._admin.unload_adapter(name)
