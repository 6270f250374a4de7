"""A worker, as its service sees it."""

import asyncio
import fcntl
import os
import signal
import socket
from collections.abc import Callable

from phalanx.host.frames import Frame, FrameSocket
from phalanx.host.processes import Child
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.service.oom_watch import OomWatch
from phalanx.shard.wire import Kind

WORKER_MODULE_VARIABLE = "PHALANX_WORKER_MODULE"
"""Names a module to run in place of the worker. It is the only way to inject a fault."""

_STACKS_BYTES = 1 << 16


class WorkerProcess:
    def __init__(self, log_level: str, on_change: Callable[[], None], on_step: Callable[[bytes], None]) -> None:
        self.status = pb.WorkerStatus(phase=pb.PHASE_STARTING)
        self.times_idle = 0
        self._on_change = on_change
        self._on_step = on_step
        self._reported = False
        self._ever_reported = False
        self._wire = FrameSocket(self._on_frame)
        """A frozen worker is sent at most a few steps and commands."""
        self.exit = ""
        """How the worker ended. Set only after all that it sent has been read."""

        self._oom = OomWatch()
        self._killed_by_another = False
        self._is_doomed = False

        self._stacks_fd = os.memfd_create("phalanx-stacks")
        fcntl.fcntl(self._stacks_fd, fcntl.F_SETFL, os.O_APPEND)
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), self._stacks_fd]
            module = os.environ.get(WORKER_MODULE_VARIABLE, "phalanx.shard.worker.worker")
            self._child = Child(module, [*map(str, fds), log_level], fds)
        self.pid = self._child.pid
        self._watcher = asyncio.create_task(self._watch(ours))

    def command(self, request: pb.ControlRequest) -> None:
        if request.HasField("load"):
            os.ftruncate(self._stacks_fd, 0)
        self._wire.send(Kind.CONTROL, request.SerializeToString())

    def take_step(self, step: bytes) -> None:
        self._wire.send(Kind.STEP, step)

    def describe(self) -> pb.ControlResponse:
        responsive = not self.exit and self._is_responsive()
        return pb.ControlResponse(
            pid=self.pid,
            exit=self.exit,
            responsive=responsive,
            signalled=not responsive and (self._killed_by_another if self.exit else self._child.is_stopped()),
            worker=self.status,
            stacks=self._stacks(),
        )

    def kill(self) -> None:
        def at_once() -> None:
            self._is_doomed = True
            self._child.kill()

        # Before its first report the worker has no handler for the signal.
        if self._ever_reported and not self.exit and not self._stacks():
            self._child.send_signal(signal.SIGUSR1)
            asyncio.get_running_loop().call_later(0.05, at_once)
        else:
            at_once()

    async def stop(self, timeout_s: float) -> None:
        """A worker that can, exits when its socket closes. Any other is killed."""
        self._wire.abort()
        if not await self._child.wait(0.1):
            self._child.kill()
            await self._child.wait(timeout_s)

    def close(self) -> None:
        os.close(self._stacks_fd)

    def _is_responsive(self) -> bool:
        """Whether it showed life since the last call. One that holds the GIL to import or compile cannot report."""
        self._oom.look()
        reported, self._reported = self._reported, False
        return reported or self._child.has_run()

    def _stacks(self) -> str:
        return os.pread(self._stacks_fd, _STACKS_BYTES, 0).decode(errors="replace")

    async def _watch(self, wire: socket.socket) -> None:
        await self._wire.connect(wire)
        await self._wire.closed.wait()
        while not self.exit:
            self.exit = await self._child.wait(60)
        if self.exit.endswith("SIGKILL") and not self._is_doomed:
            self._killed_by_another = not self._oom.has_just_killed()
            self.exit += "" if self._killed_by_another else ", as the machine or its container ran out of memory"
        self._on_change()

    def _on_frame(self, received: Frame) -> None:
        self._reported = self._ever_reported = True
        if received.kind == Kind.STEP:
            self._on_step(received.payload)
            return
        old, new = self.status, pb.WorkerStatus.FromString(received.payload)
        self.status = new
        self.times_idle += new.phase == pb.PHASE_IDLE and (old.epoch, old.phase) != (new.epoch, new.phase)
        self._on_change()
