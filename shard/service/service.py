"""A shard's gRPC service. It never imports torch, so it can answer for a worker that is frozen, stuck or dead."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import grpc

from phalanx import __version__
from phalanx.errors import ConfigError
from phalanx.host import logs, mirror_memory, pins
from phalanx.host.clock import WatchClock
from phalanx.host.descriptors import connections_per_port
from phalanx.host.frames import Frame, FrameSocket
from phalanx.host.held_weights import WeightsHolder
from phalanx.host.logs import log
from phalanx.host.processes import bind_to_parent, on_stop_signals
from phalanx.net import rpc
from phalanx.net.addresses import join_address, split_address
from phalanx.net.api_keys import ApiKeys
from phalanx.net.rpc import Context
from phalanx.net.shard_identity import ShardIdentity
from phalanx.protos import MAX_MESSAGE_BYTES, MAX_PIXEL_BYTES, RUN_ID_KEY
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.service.keeper import Keeper
from phalanx.shard.service.session import Contest, Session
from phalanx.shard.service.worker_process import WorkerProcess

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["ShardService"].full_name
_MOST_CONNECTIONS = 1024
"""A shard hears only from its scheduler, its peers and probes."""
_ATTACH_WAIT_S = 0.3
"""The longest that each of the two waits in an Attach may take. A scheduler gives an attempt a second."""
_MOST_REPLACED_RUNS = 256
_REPLACED = "another scheduler took it over while this one was silent"


class _Holder:
    """Keeps something that workers share alive across their deaths."""

    def __init__(self, hold: Callable[..., Coroutine[Any, Any, None]]) -> None:
        self._hold = hold
        self._key = b""
        self._task: asyncio.Task[None] | None = None

    def hold(self, key: bytes, *details: int) -> None:
        """In place of any other. An empty key only lets go."""
        if key != self._key:
            if self._task:
                self._task.cancel()
            self._key, self._task = key, asyncio.create_task(self._hold(key, *details)) if key else None


class ShardService:
    """A child of `phalanx serve` stops with its session. A shard on its own waits for the next scheduler."""

    def __init__(self, server: rpc.Server, log_level: str, is_child: bool, identity: ShardIdentity | None) -> None:
        self.stopping = asyncio.Event()
        self._server = server
        self._log_level = log_level
        self._is_child = is_child
        self._identity = identity
        self._session: Session | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_ready = False
        self._mirror, self._pins = _Holder(mirror_memory.hold), pins.PinHolder()
        self._weights = WeightsHolder()
        self._weights_key = _Holder(self._weights.hold)
        self._sessions = 0
        self._silent_run = ""
        """The last run, if it lost the shard by its silence. It may come back until another has attached."""
        self._replaced_runs: deque[str] = deque(maxlen=_MOST_REPLACED_RUNS)
        self._step_socket: FrameSocket | None = None
        self._worker: WorkerProcess
        self._keeper = Keeper(self)
        handlers = {
            "Control": grpc.stream_stream_rpc_method_handler(
                self._control, pb.ControlRequest.FromString, pb.ControlResponse.SerializeToString
            ),
            # Steps pass through as bytes.
            "Step": grpc.stream_stream_rpc_method_handler(self._step),
        }
        server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    async def take_steps_from(self, wire: socket.socket) -> None:
        """A child's steps and results take a socket pair, because gRPC wakes several threads for each message."""
        self._step_socket = FrameSocket(self._on_step_frame)
        await self._step_socket.connect(wire)

    def on_stop_signal(self, drain_timeout_s: float) -> None:
        """The scheduler gets the time to move this shard's rank. It ends the session when it has, or cannot."""
        if self._keeper.is_leaving or not self._session:
            self.stopping.set()
            return
        log.info("Stopping, once the scheduler has let go of this shard", timeout_s=drain_timeout_s)
        self._keeper.leave()
        self.after(drain_timeout_s, self.stopping.set)

    async def run(self) -> None:
        await self.stopping.wait()
        self._keeper.is_stopping = True
        if self._session:
            self._session.end("the shard is stopping")
        await self._server.stop(0.05)
        await self._worker.stop(timeout_s=10)

    # What the keeper asks for

    def new_worker(self) -> WorkerProcess:
        self._worker = WorkerProcess(self._log_level, lambda: self._keeper.on_change(), self._on_step)
        return self._worker

    def after(self, delay_s: float, call: Callable[[], None]) -> None:
        async def wait() -> None:
            # Time for which this process was frozen too is not held against the worker.
            clock = WatchClock(0.2)
            while clock() < delay_s:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            call()

        self._spawn(wait())

    def watch_peers(self, load: pb.Load | None) -> None:
        if self._session:
            self._session.watch_peers(load)

    def on_news(self) -> None:
        if self._session:
            self._session.changed.set()
        worker = self._worker
        if (is_ready := not worker.exit and worker.status.phase != pb.PHASE_STARTING) != self._is_ready:
            self._is_ready = is_ready
            self._spawn(self._server.set_ready(is_ready))

    # The streams

    async def _control(self, requests: AsyncIterator[pb.ControlRequest], context: Context) -> None:
        first = await context.read()
        if not isinstance(first, pb.ControlRequest) or not first.epoch.run_id or first.attach.heartbeat_interval_s <= 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be an Attach")
        if first.attach.version != __version__:
            versions = f"it runs Phalanx {__version__}, and the scheduler {first.attach.version}; use one version"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, versions)
        await self._clear_for(first.epoch.run_id, first.attach, context)
        if self._session and (known := self._session.attach.address) != first.attach.address:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"it is attached already, as {known}")
        if self._session and self._session.attach.attempt > first.attach.attempt:
            await context.abort(grpc.StatusCode.ABORTED, "a later attempt has attached")
        if self._session:
            self._session.end("it connected again")
        if self._silent_run not in ("", first.epoch.run_id):
            self._replaced_runs.append(self._silent_run)
        self._silent_run = ""
        session = self._session = Session(first.epoch.run_id, first.attach, self._identity)
        if not self._is_child:
            log.info("A scheduler attached", peer=context.peer())
        self._sessions += 1
        self._mirror.hold(first.attach.mirror_key)
        self._hold_weights(first.attach.held_key, first.attach.ranks)
        self._keeper.attach(first.epoch, first.attach)
        try:
            await _until_ended(
                session, self._listen(session, context), self._beat(session, context), session.watch_scheduler()
            )
        finally:
            if self._session is session:
                self._detach(session)
        if session.run_id in self._replaced_runs:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, _REPLACED)
        await context.abort(grpc.StatusCode.UNAVAILABLE, f"it let go of the scheduler: {session.ended.result()}")

    async def _clear_for(self, run_id: str, attach: pb.Attach, context: Context) -> None:
        """Returns once no other run has the shard, or else ends the call."""
        deadline = time.monotonic() + _ATTACH_WAIT_S
        while run_id not in self._replaced_runs:
            if not (session := self._session) or session.run_id == run_id:
                return
            match session.contest(run_id, attach):
                case Contest.WON:
                    session.end_for_silence(session.attach.answer_timeout_s)
                    self._detach(session)
                case Contest.LOST:
                    await context.abort(grpc.StatusCode.ALREADY_EXISTS, "another scheduler is using it")
                case Contest.OPEN if time.monotonic() > deadline:
                    await context.abort(grpc.StatusCode.ABORTED, "another scheduler may still be using it")
                case Contest.OPEN:
                    await asyncio.sleep(0.02)
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, _REPLACED)

    async def _step(self, requests: AsyncIterator[bytes], context: Context) -> None:
        session = self._session
        if not session or (RUN_ID_KEY, session.run_id) not in tuple(context.invocation_metadata() or ()):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "only the attached scheduler may send steps")

        async def take_steps() -> None:
            async for step in requests:
                self._worker.take_step(step)

        async def give_results() -> None:
            while True:
                await context.write(await session.results.get())

        await _until_ended(session, take_steps(), give_results())

    async def _listen(self, session: Session, context: Context) -> None:
        while isinstance(request := await context.read(), pb.ControlRequest) and not session.ended.done():
            session.heard(request)
            self._hold_pins(request)
            self._keeper.obey(request)

    def _hold_pins(self, request: pb.ControlRequest) -> None:
        match request.WhichOneof("command"):
            case "verify":
                first = pb.WeightSet(files=request.verify.slice, identity=request.verify.identity)
                self._pins.add(_pin_keys([first, *request.verify.other_sets]))
            case "load":
                first = pb.WeightSet(files=request.load.slice, identity=request.load.identity)
                self._pins.keep_only(_pin_keys([first, *request.load.other_sets]))
            case "stage":
                self._pins.keep_only(_pin_keys(request.stage.sets))

    async def _beat(self, session: Session, context: Context) -> None:
        if session.attach.held_key:
            # A Load can follow the first heartbeat, and its worker must find the sets of the run before.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._weights.is_settled.wait(), _ATTACH_WAIT_S)
        while True:
            response = self._keeper.heartbeat(session.peers.unreachable() if session.peers else [])
            response.challenge = session.challenge
            await context.write(response)
            await session.next_beat()

    def _detach(self, session: Session) -> None:
        self._session, self._silent_run = None, session.run_id if session.fell_silent else ""
        if self._is_child or self._keeper.is_leaving:
            self.stopping.set()
        elif not self.stopping.is_set():
            log.info("The scheduler left; waiting for the next", reason=session.ended.result())
            self._keeper.detach()
            # If only the connection broke, the same scheduler will soon be back for its mirror and its pin.
            # The weights also serve the next scheduler.
            sessions, delay_s = self._sessions, session.attach.scheduler_timeout_s
            self.after(delay_s, lambda: self._let_go() if sessions == self._sessions else None)

    def _let_go(self) -> None:
        self._mirror.hold(b"")
        self._pins.keep_only([])
        self._hold_weights(b"", 0)

    def _hold_weights(self, key: bytes, ranks: int) -> None:
        self._weights_key.hold(key, ranks)
        if not key:
            self._weights.let_go()

    def _on_step_frame(self, step: Frame) -> None:
        if self._session:
            self._worker.take_step(step.payload)

    def _on_step(self, result: bytes) -> None:
        if self._session and self._step_socket:
            self._step_socket.send(0, result)
        elif self._session:
            self._session.results.put_nowait(result)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _pin_keys(sets: Sequence[pb.WeightSet]) -> list[bytes]:
    keys = [each.identity.pin_key for each in sets]
    return keys + [pins.drafter_key(each.identity.pin_key) for each in sets if each.files.drafter.model]


async def _until_ended(session: Session, *parts: Coroutine[Any, Any, None]) -> None:
    """Runs the parts of a stream until one of them stops or the session ends. Either ends both."""
    tasks = [asyncio.create_task(part) for part in parts]
    watched: list[asyncio.Future[Any]] = [session.ended, *tasks]
    try:
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
    finally:
        session.end("its stream closed")
        for task in tasks:
            if not task.cancel() and not task.cancelled() and (error := task.exception()):
                log.debug("A stream broke", exc_info=error)


async def serve(
    listen: str,
    key: str | None,
    log_level: str,
    port_fd: int | None = None,
    drain_timeout_s: float = 0,
    identity: ShardIdentity | None = None,
    step_socket: socket.socket | None = None,
) -> None:
    """Runs a shard until it is stopped.

    A child of `phalanx serve` takes calls that have `key`, writes its port to `port_fd`, and gets its steps on
    `step_socket`. A shard on its own takes only TLS connections from those who share its `identity`, if it has one.
    """
    host, port = split_address(listen)
    rules = rpc.Rules(
        connections_per_port(1, _MOST_CONNECTIONS),
        ApiKeys([key] if key else []),
        identity.server_credentials() if identity else None,
        open_reflection=True,
        max_message_bytes=MAX_MESSAGE_BYTES + MAX_PIXEL_BYTES,
    )
    server = rpc.Server(host, port, SERVICE_NAME, "--listen", rules)
    if not (key or identity or ipaddress.ip_address(server.ip).is_loopback):
        raise ConfigError(
            f"Anyone who reached {listen} could make this shard load a model; set --shard-secret-file or "
            "PHALANX_SHARD_SECRET, here and on the scheduler."
        )
    service = ShardService(server, log_level, is_child=port_fd is not None, identity=identity)
    if step_socket:
        await service.take_steps_from(step_socket)
    await server.start()
    if port_fd is None:
        on_stop_signals(lambda: service.on_stop_signal(drain_timeout_s))
        log.info("Waiting for a scheduler", address=join_address(host, server.port))
    else:
        with contextlib.suppress(BrokenPipeError):
            os.write(port_fd, str(server.port).encode())
    await service.run()


if __name__ == "__main__":
    bind_to_parent()
    logs.configure(sys.argv[2], shard_pid=os.getpid())
    # The parent wrote the secret before it started us.
    parent_fd, steps = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[3]))
    asyncio.run(serve("127.0.0.1:0", os.read(parent_fd, 64).decode(), sys.argv[2], parent_fd, step_socket=steps))
