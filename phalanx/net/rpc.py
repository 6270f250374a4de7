"""What every gRPC endpoint of ours shares: addresses, the status of each error, health and reflection."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx import errors
from phalanx.net.addresses import join_address, listen
from phalanx.net.api_keys import AdminKey, ApiKeys
from phalanx.net.operator_proofs import ProofCheck
from phalanx.net.rpc_connections import Connections
from phalanx.net.rpc_details import describe
from phalanx.net.rpc_messages import Arrivals
from phalanx.net.web_pages import PageGuard
from phalanx.protos import MAX_MESSAGE_BYTES, SERVER_OPTIONS

STATUS_CODES: dict[type[errors.PhalanxError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.QuarantinedError: grpc.StatusCode.FAILED_PRECONDITION,
    # Not INTERNAL, which a client takes for a crashed server, and retries.
    errors.NotFiniteError: grpc.StatusCode.DATA_LOSS,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
LIVENESS = "liveness"

Context = grpc.aio.ServicerContext[Any, Any]
AroundCall = Callable[[str, Context], contextlib.AbstractAsyncContextManager[object]]
"""Takes a method's path, and does at least what `with_statuses` does."""

caller: ContextVar[str] = ContextVar("caller", default="")
"""The tenant whose key opened the call that this task serves."""

_VLLM_HEALTH = "/vllm.grpc.engine.VllmEngine/HealthCheck"


@contextlib.asynccontextmanager
async def with_statuses(context: Context, request: Any = None) -> AsyncIterator[None]:
    """Ends a call with the status of the error that it raises. The request is for naming the field at fault."""
    try:
        yield
    except errors.PhalanxError as error:
        code = STATUS_CODES[type(error)]
        text, details = describe(error, code, request)
        await context.abort(code, text, (*(context.trailing_metadata() or ()), details))


@dataclass(frozen=True)
class Rules:
    """Who may call a server, and for how long they may keep it waiting."""

    max_connections: int
    keys: ApiKeys = field(default_factory=ApiKeys)
    credentials: grpc.ServerCredentials | None = None
    pages: PageGuard | None = None
    open_reflection: bool = False
    send_timeout_s: float = 30
    max_message_bytes: int = MAX_MESSAGE_BYTES


class _Gate(grpc.aio.ServerInterceptor):
    """Checks the key before a message is read. Health needs no key, since balancers and orchestrators have none."""

    def __init__(self, server: "Server", rules: Rules, connections: Connections) -> None:
        self._server = server
        self._keys = rules.keys
        self._pages = rules.pages
        self._connections = connections
        self._open = (f"/{health.SERVICE_NAME}/", _VLLM_HEALTH, *["/grpc.reflection."] * rules.open_reflection)
        # Apart, so that callers with no key cannot use up the patience that is meant for those with one.
        self._arrivals, self._open_arrivals = Arrivals(rules.send_timeout_s), Arrivals(0)
        self._gated = functools.lru_cache(256)(self._gate)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        tenant, metadata = None, dict(details.invocation_metadata or ())
        try:
            if admin_key := self._server.admin_services.get(service := _service_of(details.method)):
                admin_key.check(metadata.get("authorization"))
                tenant = ""
            elif not (details.method.startswith(self._open) or service in self._server.operators):
                tenant = self._keys.tenant_of(metadata.get("authorization"))
                # Over TLS a browser speaks HTTP/2, and so can reach this port.
                if self._pages and not self._keys.are_required:
                    self._pages.check(metadata.get("origin"), None)
        except (errors.UnauthenticatedError, errors.ForbiddenError) as error:
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._refuse, details.method, error))
        return self._gated(details.method, tenant, handler) if (handler := await continuation(details)) else None

    def _gate(self, method: str, tenant: str | None, handler: Any) -> Any:
        # Every method is given a stream of requests, since gRPC itself would wait for a single one without limit.
        wrap = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        serve = functools.partial(self._serve, method, tenant, handler)
        return wrap(serve, handler.request_deserializer, handler.response_serializer)

    async def _serve(self, method: str, tenant: str | None, handler: Any, request: Any, context: Context) -> Any:
        """`tenant` is None for a method that takes no key."""
        caller.set(tenant or "")
        is_open, proofs = tenant is None, self._server.operators.get(_service_of(method))
        try:
            is_admin = _service_of(method) in self._server.admin_services
            if not (is_open or is_admin or method.startswith("/grpc.reflection.")):
                await self._server.before_call()
            if not handler.request_streaming:
                request = await (self._open_arrivals if is_open else self._arrivals).read(context, tenant or "")
            if proofs:
                await proofs.check(method, request, context)
        except errors.PhalanxError as error:
            await self._refuse(method, error, request, context)
        behaviour = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        with contextlib.nullcontext() if is_open and not proofs else self._connections.in_use(context.peer()):
            if not inspect.isasyncgen(result := behaviour(request, context)):
                return await result if inspect.isawaitable(result) else result
            async with contextlib.aclosing(result):
                async for response in result:
                    await context.write(response)
        return None

    async def _refuse(self, method: str, error: errors.PhalanxError, _: object, context: Context) -> None:
        async with self._server.around_refusal(method, context):
            raise error


class Server:
    """A bound gRPC server with standard health and reflection. Add services to `grpc`, then `start`."""

    def __init__(self, host: str, port: int, service_name: str, flag: str, rules: Rules) -> None:
        # gRPC does not say why a bind failed, and is content if one of a name's addresses binds.
        with listen(host, port, flag) as trial:
            self.ip: str = trial.getsockname()[0]
        self.around_refusal: AroundCall = lambda _, context: with_statuses(context)
        self.before_call: Callable[[], Awaitable[None]] = _at_once
        """Can hold back or refuse calls, except those of health, reflection, operators and admins."""
        self.operators: dict[str, ProofCheck] = {}
        """The services that take a proof of the shard secret in place of a key."""
        self.admin_services: dict[str, AdminKey] = {}
        """The services that take only the admin key."""
        self._connections = Connections(rules.max_connections)
        options = (
            *SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", rules.max_connections),
            ("grpc.max_receive_message_length", rules.max_message_bytes),
        )
        self.grpc = grpc.aio.server(options=options, interceptors=[_Gate(self, rules, self._connections)])
        try:
            address = join_address(self.ip, port)
            self.port = (
                self.grpc.add_secure_port(address, rules.credentials)
                if rules.credentials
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
        self._keeping_room = asyncio.create_task(self._connections.keep_room(self.port))

    async def stop(self, grace_s: float) -> None:
        self._keeping_room.cancel()
        await self.grpc.stop(grace_s)

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", *self.service_names):
            await self._health.set(name, status)


def _service_of(method: str) -> str:
    return method.rpartition("/")[0].lstrip("/")


async def _at_once() -> None:
    """Holds nothing back."""
