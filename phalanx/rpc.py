"""What every gRPC endpoint of ours shares: addresses, the status of each error, health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx import errors
from phalanx.addresses import join_address, listen
from phalanx.protos import SERVER_OPTIONS

STATUS_CODES: dict[type[errors.PhalanxError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.QuarantinedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
LIVENESS = "liveness"


class Server:
    """A bound gRPC server with standard health and reflection. Add the service to `grpc`, then `start`."""

    def __init__(self, host: str, port: int, service_name: str, flag: str) -> None:
        # gRPC does not say why a bind failed, and is content if one of a name's addresses binds.
        with listen(host, port, flag) as trial:
            bound_host = trial.getsockname()[0]
        self.grpc = grpc.aio.server(options=SERVER_OPTIONS)
        try:
            self.port = self.grpc.add_insecure_port(join_address(bound_host, port))
        except RuntimeError:
            raise errors.ConfigError(f"Cannot listen on {join_address(host, port)}; change {flag}.") from None
        self._service_name = service_name
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([service_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)

    async def start(self) -> None:
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self.grpc.start()

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", self._service_name):
            await self._health.set(name, status)
