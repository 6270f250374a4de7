"""A shard's gRPC service. It never imports torch, so it can answer for a worker that is frozen, stuck or dead."""

import asyncio
import contextlib
import ipaddress
import os
import sys
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import grpc

from phalanx import __version__, logs, rpc
from phalanx.addresses import join_address, split_address
from phalanx.clock import WatchClock
from phalanx.descriptors import connections_per_port
from phalanx.errors import ConfigError
from phalanx.logs import log
from phalanx.processes import bind_to_parent, on_stop_signals
from phalanx.protos import RUN_ID_KEY
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.frames import Kind
from phalanx.shard.session import Session
from phalanx.shard.worker_process import WorkerProcess

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["ShardService"].full_name
_MOST_CONNECTIONS = 1024
"""A shard hears only from its scheduler, its peers and probes."""

Context = grpc.aio.ServicerContext[Any, Any]


class ShardService:
    """A child of `phalanx serve` stops with its session. A shard on its own waits for the next scheduler."""

    def __init__(self, server: rpc.Server, log_level: str, is_child: bool) -> None:
        self.stopping = asyncio.Event()
        self._server = server
        self._log_level = log_level
        self._is_child = is_child
        self._session: Session | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._condemned: WorkerProcess | None = None
        self._is_ready = False
        self._abort_timeout_s = 0.0
        """From the last Load. A worker that has had none is in no group."""
        self._worker_id = 1
        self._worker = WorkerProcess(log_level, self._on_change, self._on_step)
        handlers = {
            "Control": grpc.stream_stream_rpc_method_handler(
                self._control, pb.ControlRequest.FromString, pb.ControlResponse.SerializeToString
            ),
            # Steps pass through as bytes.
            "Step": grpc.stream_stream_rpc_method_handler(self._step),
        }
        server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    async def run(self) -> None:
        await self.stopping.wait()
        if self._session:
            self._session.end("the shard is stopping")
        await self._server.stop(0.05)
        await self._worker.stop(timeout_s=10)

    async def _control(self, requests: AsyncIterator[pb.ControlRequest], context: Context) -> None:
        first = await context.read()
        if not isinstance(first, pb.ControlRequest) or not first.epoch.run_id or first.attach.heartbeat_interval_s <= 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be an Attach")
        if first.attach.version != __version__:
            versions = f"it runs Phalanx {__version__}, and the scheduler {first.attach.version}; use one version"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, versions)
        if self._session and self._session.epoch.run_id != first.epoch.run_id:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "another scheduler is using it")
        if self._session and self._session.attach.attempt > first.attach.attempt:
            await context.abort(grpc.StatusCode.ABORTED, "a later attempt has attached")
        if self._session:
            self._session.end("it connected again")
        session = self._session = Session(first.epoch, first.attach)
        if not self._is_child:
            log.info("A scheduler attached", peer=context.peer())
        self._introduce(session)
        self._spawn(self._kill_unless_aborted())
        try:
            await _until_ended(
                session, self._listen(session, context), self._beat(session, context), session.watch_scheduler()
            )
        finally:
            if self._session is session:
                self._detach(session)
        await context.abort(grpc.StatusCode.UNAVAILABLE, f"it let go of the scheduler: {session.ended.result()}")

    async def _step(self, requests: AsyncIterator[bytes], context: Context) -> None:
        session = self._session
        if not session or (RUN_ID_KEY, session.epoch.run_id) not in tuple(context.invocation_metadata() or ()):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "only the attached scheduler may send steps")

        async def take_steps() -> None:
            async for step in requests:
                self._worker.send(Kind.STEP, step)

        async def give_results() -> None:
            while True:
                await context.write(await session.results.get())

        await _until_ended(session, take_steps(), give_results())

    async def _listen(self, session: Session, context: Context) -> None:
        while isinstance(request := await context.read(), pb.ControlRequest) and not session.ended.done():
            session.heard()
            command = request.WhichOneof("command")
            if request.epoch.run_id == session.epoch.run_id and request.epoch.number > session.epoch.number:
                session.epoch = request.epoch
                session.watch_peers(None)
                self._abort(request.epoch)
            if request.epoch != session.epoch:
                continue
            if command == "start":
                self._start_worker()
            elif command == "kill" and request.kill.worker_id == self._worker_id:
                await self._worker.kill()
            elif command in ("load", "join"):
                if command == "load":
                    self._abort_timeout_s = request.load.abort_timeout_s
                    self._worker.forget_stacks()
                    session.watch_peers(request.load)
                self._worker.send(Kind.CONTROL, request.SerializeToString())

    async def _beat(self, session: Session, context: Context) -> None:
        while True:
            worker = self._worker
            await context.write(
                pb.ControlResponse(
                    worker_id=self._worker_id,
                    pid=worker.pid,
                    exit=worker.exit,
                    responsive=(responsive := not worker.exit and worker.is_responsive()),
                    signalled=not responsive and worker.was_signalled(),
                    worker=worker.status,
                    stacks=worker.stacks(),
                    unreachable_ranks=session.peers.unreachable() if session.peers else [],
                )
            )
            await session.next_beat()

    def _detach(self, session: Session) -> None:
        self._session = None
        if self._is_child:
            self.stopping.set()
        elif not self.stopping.is_set():
            log.info("The scheduler left; waiting for the next", reason=session.ended.result())
            self._abort(pb.Epoch())
            self._spawn(self._kill_unless_aborted())
            self._start_worker()

    def _introduce(self, session: Session) -> None:
        self._worker.send(Kind.CONTROL, pb.ControlRequest(attach=session.attach).SerializeToString())
        self._abort(session.epoch)

    def _abort(self, epoch: pb.Epoch) -> None:
        self._worker.send(Kind.CONTROL, pb.ControlRequest(epoch=epoch, abort=pb.Abort()).SerializeToString())

    async def _kill_unless_aborted(self) -> None:
        """No scheduler answers for a group that outlived its own, so the service holds that deadline."""
        worker, clock = self._worker, WatchClock(0.2)
        if worker.status.phase in (pb.PHASE_STARTING, pb.PHASE_IDLE):
            return
        times_idle = worker.times_idle
        while clock() < self._abort_timeout_s:
            await asyncio.sleep(0.05)
            if worker.exit or worker.times_idle > times_idle:
                return
        log.warning("Killing a worker that did not leave its group", pid=worker.pid)
        self._condemned = worker
        await worker.kill()

    def _start_worker(self) -> None:
        if self._worker.exit and not self.stopping.is_set():
            self._worker.close()
            self._worker_id += 1
            self._worker = WorkerProcess(self._log_level, self._on_change, self._on_step)
            if self._session:
                self._introduce(self._session)
            self._on_change()

    def _on_change(self) -> None:
        worker = self._worker
        if worker.exit and worker is self._condemned:
            # Replaced before the next scheduler hears of it: this death is not a fault of its group.
            self._start_worker()
            return
        if self._session:
            self._session.changed.set()
        elif worker.exit:
            # After a pause, since a worker that cannot start would otherwise spin.
            asyncio.get_running_loop().call_later(1, lambda: None if self._session else self._start_worker())
        if (is_ready := not worker.exit and worker.status.phase != pb.PHASE_STARTING) != self._is_ready:
            self._is_ready = is_ready
            self._spawn(self._server.set_ready(is_ready))

    def _on_step(self, result: bytes) -> None:
        if self._session:
            self._session.results.put_nowait(result)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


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


async def serve(listen: str, secret: str | None, log_level: str, port_fd: int | None = None) -> None:
    """Runs a shard until it is stopped. A child of `phalanx serve` writes its port to `port_fd`."""
    host, port = split_address(listen)
    rules = rpc.Rules(connections_per_port(1, _MOST_CONNECTIONS), [secret] if secret else [], open_reflection=True)
    server = rpc.Server(host, port, SERVICE_NAME, "--listen", rules)
    if not (secret or ipaddress.ip_address(server.ip).is_loopback):
        raise ConfigError(
            f"Anyone who reached {listen} could make this shard load a model; set --shard-secret-file or "
            "PHALANX_SHARD_SECRET, here and on the scheduler."
        )
    service = ShardService(server, log_level, is_child=port_fd is not None)
    await server.start()
    if port_fd is None:
        on_stop_signals(service.stopping.set)
        log.info("Waiting for a scheduler", address=join_address(host, server.port))
    else:
        with contextlib.suppress(BrokenPipeError):
            os.write(port_fd, str(server.port).encode())
    await service.run()


if __name__ == "__main__":
    bind_to_parent()
    logs.configure(sys.argv[2], shard_pid=os.getpid())
    # The parent wrote the secret before it started us.
    parent_fd = int(sys.argv[1])
    asyncio.run(serve("127.0.0.1:0", os.read(parent_fd, 64).decode(), sys.argv[2], parent_fd))
