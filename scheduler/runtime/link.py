"""The scheduler's two streams to one shard."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import Any

import grpc

from phalanx import __version__
from phalanx.host.frames import FrameSocket
from phalanx.net.shard_identity import (
    ShardIdentity,
    derive_identity,
    explain_handshake,
    explain_plain_failure,
    shard_channel,
)
from phalanx.protos import CHANNEL_OPTIONS, RUN_ID_KEY, shard_pb2_grpc
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.events import Event, Heartbeat, Lost
from phalanx.scheduler.group.faults import Cause

_STEP_METHOD = f"/{pb.DESCRIPTOR.services_by_name['ShardService'].full_name}/Step"
_REFUSALS = {
    grpc.StatusCode.ALREADY_EXISTS: None,
    grpc.StatusCode.FAILED_PRECONDITION: None,
    grpc.StatusCode.PERMISSION_DENIED: None,
    grpc.StatusCode.UNIMPLEMENTED: "it is not a Phalanx shard",
    grpc.StatusCode.UNAUTHENTICATED: "it is not a shard that was started with `phalanx shard`",
}
_RETRY_S = 0.1
# Probing the bandwidth sets off a ping, and timers, for every heartbeat. Only small messages come this way.
_OPTIONS = *CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0), ("grpc.enable_retries", 0)


class Endpoint:
    """A shard that something else runs. The launcher's subclass is one that the scheduler runs itself."""

    is_remote = True

    def __init__(self, address: str, secret: str | None) -> None:
        self.address = address
        self.identity: ShardIdentity | None = None
        self.metadata: list[tuple[str, str]] = []
        self.step_socket: socket.socket | None = None
        """If set, steps and their results are frames on this socket, in place of the gRPC stream."""
        self._shard_secret = secret

    async def open(self) -> None:
        """Returns once `address` is worth trying."""
        if self._shard_secret and not self.identity:
            self.identity = await asyncio.to_thread(derive_identity, self._shard_secret)

    async def explain(self, details: str) -> str | None:
        """Why a connection failed with this message of gRPC's, if another try cannot help."""
        if not self.is_remote:
            return None
        return explain_handshake(details) if self.identity else await explain_plain_failure(self.address)

    async def watch(self) -> tuple[Cause, str]:
        """Returns if the shard is known, without the network, to have failed."""
        return await asyncio.Future[tuple[Cause, str]]()

    async def close(self, gently: bool) -> None:
        """Returns once nothing that `open` started is left."""


class Link:
    """Lasts until the streams break or it is closed. Every attempt has a new channel, so a name is resolved anew."""

    def __init__(
        self,
        shard: int,
        endpoint: Endpoint,
        config: RecoveryConfig,
        epoch: pb.Epoch,
        run: pb.Attach,
        on_event: Callable[[Event], None],
        on_result: Callable[[int, pb.StepResponse], None],
    ) -> None:
        """`run` has the fields that only the driver knows, which are the same for every link."""
        self.commands: asyncio.Queue[pb.ControlRequest] = asyncio.Queue()
        self._steps: asyncio.Queue[bytes] = asyncio.Queue()
        self._frames = FrameSocket(lambda frame: self._on_step(pb.StepResponse.FromString(frame.payload)))
        self._shard = shard
        self._endpoint = endpoint
        self._config = config
        self._epoch = epoch
        self._run = run
        self._on_event = on_event
        self._on_result = on_result
        self._attached = False
        self._closed = False
        self._is_replaced = False
        self._answer = 0

    async def run(self) -> None:
        """Reports the loss of the shard, and ends."""
        talk, watch = asyncio.create_task(self._talk()), asyncio.create_task(self._endpoint.watch())
        try:
            await asyncio.wait([talk, watch], return_when=asyncio.FIRST_COMPLETED)
            if not self._endpoint.is_remote:
                # How a child ended says more than that its socket closed.
                await asyncio.wait([watch], timeout=0.1)
            cause, detail = (watch if watch.done() else talk).result()
            self._emit(Lost(self._shard, cause, detail, self._is_replaced))
        finally:
            talk.cancel()
            watch.cancel()
            await asyncio.gather(talk, watch, return_exceptions=True)

    def send_step(self, step: bytes) -> None:
        """Never waits. Steps are serialised once, for all ranks."""
        if self._endpoint.step_socket:
            self._frames.send(0, step)
        else:
            self._steps.put_nowait(step)

    def mute(self) -> None:
        self._closed = True

    async def _talk(self) -> tuple[Cause, str]:
        await self._endpoint.open()
        address, patience_s = self._endpoint.address, 1.0
        while True:
            try:
                async with shard_channel(address, self._endpoint.identity, _OPTIONS) as channel:
                    await self._stream(channel, patience_s if self._endpoint.is_remote else None)
                reason = "it closed its stream"
            except TimeoutError:
                patience_s = min(2 * patience_s, 5)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS:
                    self._is_replaced = error.code() == grpc.StatusCode.PERMISSION_DENIED
                    why = _REFUSALS[error.code()] or error.details()
                    return Cause.REFUSED, f"{address} refuses this scheduler: {why}"
                reason = error.details() or error.code().name
                was_reached = self._attached or error.code() == grpc.StatusCode.ABORTED
                if not was_reached and (why := await self._endpoint.explain(reason)):
                    return Cause.REFUSED, f"{address} refuses this scheduler: {why}"
            if self._attached:
                return Cause.DISCONNECTED, f"the connection to {address} broke ({reason})"
            await asyncio.sleep(_RETRY_S)

    async def _stream(self, channel: grpc.aio.Channel, patience_s: float | None) -> None:
        attach = pb.Attach(
            version=__version__,
            heartbeat_interval_s=self._config.heartbeat_interval_s,
            scheduler_timeout_s=self._config.scheduler_timeout_s,
            attempt=time.monotonic_ns(),
            answer_timeout_s=self._config.heartbeat_timeout_s,
            address=self._endpoint.address,
        )
        attach.MergeFrom(self._run)
        control = shard_pb2_grpc.ShardServiceStub(channel).Control(metadata=self._endpoint.metadata)
        tasks = [
            asyncio.create_task(_write(control, self.commands, pb.ControlRequest(epoch=self._epoch, attach=attach)))
        ]
        try:
            async with asyncio.timeout(patience_s):
                first = await control.read()
            if first is grpc.aio.EOF:
                return
            self._attached = True
            self._on_heartbeat(first)
            tasks += (readers := [asyncio.create_task(_read(control, self._on_heartbeat))])
            if wire := self._endpoint.step_socket:
                await self._frames.connect(wire)
            else:
                steps: Any = channel.stream_stream(_STEP_METHOD, response_deserializer=pb.StepResponse.FromString)
                steps = steps(metadata=[(RUN_ID_KEY, self._epoch.run_id), *self._endpoint.metadata])
                readers.append(asyncio.create_task(self._read_results(steps)))
                tasks += readers[1], asyncio.create_task(_write(steps, self._steps))
            # The control stream's end has the reason, and the last heartbeats come before it.
            await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(readers[:1], timeout=_RETRY_S)
            next(reader for reader in readers if reader.done()).result()
        finally:
            self._frames.abort()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read_results(self, steps: Any) -> None:
        try:
            await _read(steps, self._on_step)
        except grpc.aio.AioRpcError as error:
            # Steps are denied whenever the session has ended. Only the control stream can say that the run is replaced.
            if error.code() != grpc.StatusCode.PERMISSION_DENIED:
                raise

    def _on_heartbeat(self, response: pb.ControlResponse) -> None:
        if response.challenge > self._answer:
            self._answer = response.challenge
            self.commands.put_nowait(pb.ControlRequest(epoch=self._epoch, answer=self._answer))
        self._emit(Heartbeat(self._shard, self._endpoint.address, response))

    def _on_step(self, result: pb.StepResponse) -> None:
        if not self._closed:
            self._on_result(self._shard, result)

    def _emit(self, event: Event) -> None:
        if not self._closed:
            self._on_event(event)


async def _read(call: Any, on_message: Callable[[Any], None]) -> None:
    while (message := await call.read()) is not grpc.aio.EOF:
        on_message(message)


async def _write(call: Any, messages: asyncio.Queue[Any], first: Any = None) -> None:
    """Its errors go unread: the reader of the same call gets the real status."""
    if first is not None:
        await call.write(first)
    while True:
        await call.write(await messages.get())
