"""A gateway's connection to one replica."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import grpc

from phalanx.errors import ConfigError, InvalidRequestError, NotFoundError, UnavailableError
from phalanx.gateway.remote.uploads import Uploads
from phalanx.host.clock import WatchClock
from phalanx.net.tls import Tls
from phalanx.protos import CHANNEL_OPTIONS, FLEET_PROTOCOL, OLDEST_FLEET_PROTOCOL, fleet_pb2_grpc
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.changes import ADMIN_HEADER
from phalanx.scheduler.api.fleet.model_text import MAX_TEXT_BYTES
from phalanx.scheduler.api.fleet.session import PATIENCE_S

_BEATS_IN_A_TIMEOUT = 8
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1
_CONNECT_S, _DESCRIBE_S = 10, 120
_ADVICE = {
    grpc.StatusCode.UNAUTHENTICATED: "it refuses the gateway's key; set --replica-api-key",
    grpc.StatusCode.UNIMPLEMENTED: "it is not a Phalanx scheduler, or is too old for a fleet",
}
_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_retries", 0),
    # Probing the bandwidth sets off a ping for most messages. A fixed window serves as well.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
)
_LACKS_ADMIN_KEY = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED)
_REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError, grpc.StatusCode.NOT_FOUND: NotFoundError}
_GATEWAYS_FAULT = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)

Call = grpc.aio.StreamStreamCall[pb.LinkRequest, pb.LinkResponse]


@dataclass(frozen=True)
class LinkSettings:
    timeout_s: float
    key: Callable[[], str | None]
    """Read at each connection, since a key file can change."""
    tls: Tls | None = None
    admin_key: str | None = None


class Loss(NamedTuple):
    """Why a link ended, or could not be made."""

    reason: str
    is_blameless: bool = False
    """Whether it is known that the replica did not crash: it said goodbye, or it gave up on this gateway."""
    needs_operator: bool = False


def lacks_admin_key(address: str) -> InvalidRequestError:
    return InvalidRequestError(f"The replica {address} lacks this gateway's --admin-key.")


class ReplicaLink:
    def __init__(
        self,
        address: str,
        tls_name: str,
        settings: LinkSettings,
        on_message: Callable[[pb.LinkResponse], None],
        on_loss: Callable[[Loss], None],
    ) -> None:
        self.uploads = Uploads()
        """Each connection has its own, so nothing that was meant for one reaches the next."""
        self._address, self._tls_name, self._settings = address, tls_name, settings
        self._on_message, self._on_loss = on_message, on_loss
        self._interval_s = settings.timeout_s / _BEATS_IN_A_TIMEOUT
        self._clock = WatchClock(2 * self._interval_s)
        self._heard_at, self._paused_at, self._awake_at = 0.0, -math.inf, time.monotonic()
        self._is_up = False
        self._stub: fleet_pb2_grpc.FleetServiceStub | None = None
        self._change_stub: fleet_pb2_grpc.ChangeServiceStub | None = None

    async def run(self) -> NoReturn:
        delay_s = _FIRST_RETRY_S
        while True:
            began_at = time.monotonic()
            try:
                # A new channel finds a restarted replica at once, where an old one backs off for many seconds.
                async with self._new_channel() as channel:
                    self._stub = fleet_pb2_grpc.FleetServiceStub(channel)
                    self._change_stub = fleet_pb2_grpc.ChangeServiceStub(channel)
                    self._lose(await self._converse(self._stub))
            except ConfigError as error:
                self._lose(Loss(str(error), needs_operator=True))
            has_lasted = time.monotonic() - began_at > _LAST_RETRY_S
            await asyncio.sleep(delay_s := _FIRST_RETRY_S if has_lasted else min(2 * delay_s, _LAST_RETRY_S))

    async def describe(self) -> bytes:
        """Fetches what `read_text` reads, over the link's own connection, and so from the same process."""
        if not (stub := self._stub):
            raise UnavailableError("The link has ended.")
        packed = bytearray()
        try:
            async for response in stub.Describe(pb.DescribeRequest(), metadata=self._metadata, timeout=_DESCRIBE_S):
                packed += response.part
                if len(packed) > MAX_TEXT_BYTES:
                    raise ConfigError(f"The model's tokenizer takes over {MAX_TEXT_BYTES >> 20} MiB.")
        except grpc.aio.AioRpcError as error:
            is_lasting = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            raise (ConfigError if is_lasting else UnavailableError)(str(error.details())) from None
        return bytes(packed)

    async def make_change(self, request: pb.MakeChangeRequest) -> None:
        """The call ends with the link, so a frozen replica cannot hold it up."""
        if not (self._stub and self._change_stub):
            raise UnavailableError("The link has ended.")
        try:
            await self._change_stub.MakeChange(request, metadata=self._admin_metadata("authorization"))
        except grpc.aio.AioRpcError as error:
            if error.code() in _LACKS_ADMIN_KEY:
                raise lacks_admin_key(self._address) from None
            raise _REFUSALS.get(error.code(), UnavailableError)(str(error.details())) from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError("The link has ended.") from None

    @property
    def _metadata(self) -> Any:
        key = self._settings.key()
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError("The key for replicas must be printable ASCII.")
        return (("authorization", f"Bearer {key}"),) if key else ()

    def _admin_metadata(self, header: str) -> Any:
        return ((header, f"Bearer {key}"),) if (key := self._settings.admin_key) else ()

    def _new_channel(self) -> grpc.aio.Channel:
        target = f"dns:///{self._address}"
        if not (tls := self._settings.tls):
            return grpc.aio.insecure_channel(target, _OPTIONS)
        name = [("grpc.ssl_target_name_override", self._tls_name)] if self._tls_name else []
        return grpc.aio.secure_channel(target, tls.channel_credentials(), (*_OPTIONS, *name))

    def _now(self) -> float:
        """Also notes a pause of this process that was long enough for the replica to give up on it."""
        now, before, self._awake_at = self._clock(), self._awake_at, time.monotonic()
        if self._awake_at - before > PATIENCE_S / 2:
            self._paused_at = now
        return now

    def _lose(self, loss: Loss) -> None:
        self._is_up, self._stub, self.uploads = False, None, Uploads()
        self._on_loss(loss)

    async def _converse(self, stub: fleet_pb2_grpc.FleetServiceStub) -> Loss:
        call, self._heard_at = stub.Link(metadata=self._metadata + self._admin_metadata(ADMIN_HEADER)), self._now()
        reading, watching = asyncio.create_task(self._read(call)), asyncio.create_task(self._watch())
        writing = asyncio.create_task(self._write(call))
        try:
            done, _ = await asyncio.wait([reading, watching], return_when=asyncio.FIRST_COMPLETED)
            loss = (reading if reading in done else watching).result()
        finally:
            for task in (reading, watching, writing):
                task.cancel()
            call.cancel()
        # After a long pause of this process the replica has closed the link, and its reason may not have got through.
        is_after_pause = self._now() - self._paused_at < self._settings.timeout_s
        return loss._replace(is_blameless=True) if is_after_pause else loss

    async def _read(self, call: Call) -> Loss:
        try:
            while isinstance(message := await call.read(), pb.LinkResponse):
                # A replica that is starting has no streams to lose, and its imports can hold up its heartbeats.
                self._heard_at, self._is_up = self._now(), message.status.state != pb.STATE_STARTING
                self._on_message(message)
                # Callers get their tokens before gRPC is asked for the next message.
                await asyncio.sleep(0)
        except grpc.aio.AioRpcError as error:
            code = error.code()
            is_refusal = code in _ADVICE or code == grpc.StatusCode.FAILED_PRECONDITION
            reason = _ADVICE.get(code) or str(error.details())[:300]
            if "http1.x server" in reason:
                return Loss("it speaks HTTP; name the replica's --grpc-port in --replicas", True, True)
            return Loss(reason, is_refusal or code in _GATEWAYS_FAULT, is_refusal or "handshake" in reason.lower())
        return Loss("it has stopped", is_blameless=True)

    async def _write(self, call: Call) -> None:
        uploads = self.uploads
        hello = pb.Hello(
            oldest_protocol=OLDEST_FLEET_PROTOCOL,
            newest_protocol=FLEET_PROTOCOL,
            heartbeat_interval_s=self._interval_s,
            reads_holdings=True,
        )
        try:
            await call.write(pb.LinkRequest(hello=hello))
            while True:
                await uploads.has_news.wait()
                await call.write(uploads.take())
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # The reader gets the cause.
            return

    async def _watch(self) -> Loss:
        """The clock stands still while this process does, so a gateway that was frozen finds no replica silent."""
        while True:
            await asyncio.sleep(self._interval_s)
            now = self._now()
            # This check lags by up to an interval.
            limit_s = self._settings.timeout_s - self._interval_s if self._is_up else _CONNECT_S
            if now - self._heard_at > limit_s:
                return Loss(f"it has been silent for {now - self._heard_at:.1f} s")
            self.uploads.has_news.set()
