"""phalanx.v1.AdminService."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from phalanx.net import rpc
from phalanx.net.api_keys import AdminKey
from phalanx.net.rpc import Context
from phalanx.protos import inference_pb2 as pb
from phalanx.protos import inference_pb2_grpc
from phalanx.scheduler.api.admin import CheckedAdmin
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.grpc.records import recorded
from phalanx.scheduler.telemetry.call_log import CallRecord

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["AdminService"].full_name


def add_admin_service(server: rpc.Server, frontends: Frontends, key: AdminKey) -> None:
    server.admin_services[SERVICE_NAME] = key
    server.service_names.append(SERVICE_NAME)
    inference_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(frontends), server.grpc)


class AdminService(inference_pb2_grpc.AdminServiceServicer):
    def __init__(self, frontends: Frontends) -> None:
        self._call_log, self._admin = frontends.call_log, CheckedAdmin(frontends.admin)

    async def LoadAdapter(self, message: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with self._recorded("LoadAdapter", context, message):
            await self._admin.load_adapter(message.name, message.path, message.replace, message.model)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, message: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        async with self._recorded("UnloadAdapter", context, message):
            await self._admin.unload_adapter(message.name)
        return pb.UnloadAdapterResponse()

    async def UpdateWeights(self, message: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        async with self._recorded("UpdateWeights", context, message):
            weights_id = await self._admin.update_weights(message.model_path, message.model)
        return pb.UpdateWeightsResponse(weights_id=weights_id)

    async def Sleep(self, message: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        async with self._recorded("Sleep", context, message):
            await self._admin.sleep(message.level if message.HasField("level") else 1, message.mode)
        return pb.SleepResponse()

    async def WakeUp(self, message: pb.WakeUpRequest, context: Context) -> pb.WakeUpResponse:
        async with self._recorded("WakeUp", context, message):
            await self._admin.wake_up(message.tags)
        return pb.WakeUpResponse()

    async def IsSleeping(self, message: pb.IsSleepingRequest, context: Context) -> pb.IsSleepingResponse:
        async with self._recorded("IsSleeping", context, message):
            is_sleeping = await self._admin.is_sleeping()
        return pb.IsSleepingResponse(is_sleeping=is_sleeping)

    def _recorded(self, method: str, context: Context, message: Any) -> AbstractAsyncContextManager[CallRecord]:
        return recorded(self._call_log, f"/{SERVICE_NAME}/{method}", context, message)
