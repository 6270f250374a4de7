"""What every gRPC endpoint of ours shares: addresses, the status of each error, health and reflection."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx import errors
from phalanx.access import check_key
from phalanx.addresses import join_address, listen
from phalanx.protos import SERVER_OPTIONS
from phalanx.tls import Tls

STATUS_CODES: dict[type[errors.PhalanxError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.QuarantinedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
LIVENESS = "liveness"

AroundCall = Callable[[str, grpc.aio.ServicerContext[Any, Any]], contextlib.AbstractAsyncContextManager[object]]
"""Takes a method's path, and does at least what `with_statuses` does."""

_VLLM_HEALTH = "/vllm.grpc.engine.VllmEngine/HealthCheck"
_LONGEST_DETAILS = 600
"""A status travels in a header, escaped, and clients drop a call whose headers pass 8 KiB."""


@contextlib.asynccontextmanager
async def with_statuses(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """Ends a call with the status of the error that it raises."""
    try:
        yield
    except errors.PhalanxError as error:
        await context.abort(STATUS_CODES[type(error)], str(error)[:_LONGEST_DETAILS])


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Before a message is read. Health needs no key, since balancers and orchestrators have none."""

    def __init__(self, keys: Sequence[str], open_reflection: bool, around_refusal: AroundCall) -> None:
        self._around_refusal = around_refusal
        self._keys = keys
        self._open = (f"/{health.SERVICE_NAME}/", _VLLM_HEALTH, *["/grpc.reflection."] * open_reflection)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(self._open):
                check_key(dict(details.invocation_metadata or ()).get("authorization"), self._keys)
        except errors.UnauthenticatedError as error:
            reason = str(error)

            async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
                async with self._around_refusal(details.method, context):
                    raise errors.UnauthenticatedError(reason)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


class Server:
    """A bound gRPC server with standard health and reflection. Add services to `grpc`, then `start`."""

    def __init__(
        self,
        host: str,
        port: int,
        service_name: str,
        flag: str,
        keys: Sequence[str] = (),
        tls: Tls | None = None,
        open_reflection: bool = False,
    ) -> None:
        # gRPC does not say why a bind failed, and is content if one of a name's addresses binds.
        with listen(host, port, flag) as trial:
            self.ip: str = trial.getsockname()[0]
        self.around_refusal: AroundCall = lambda _, context: with_statuses(context)
        key_check = _KeyCheck(keys, open_reflection, lambda method, context: self.around_refusal(method, context))
        self.grpc = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[key_check] if keys else [])
        try:
            address = join_address(self.ip, port)
            self.port = (
                self.grpc.add_secure_port(address, tls.server_credentials())
                if tls
                else self.grpc.add_insecure_port(address)
            )
        except RuntimeError:
            raise errors.ConfigError(f"Cannot listen on {join_address(host, port)}; change {flag}.") from None
        self.service_names = [service_name]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)

    async def start(self) -> None:
        names = [*self.service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self.grpc.start()

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", *self.service_names):
            await self._health.set(name, status)
