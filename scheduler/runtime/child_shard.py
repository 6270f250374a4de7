"""Runs shards as children of the scheduler, for `phalanx serve`."""

import asyncio
import contextlib
import os
import secrets
import socket

import psutil

from phalanx.host.clock import WatchClock
from phalanx.host.processes import PARENT_PID_VARIABLE, Child
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.device_limits import highest_limits
from phalanx.scheduler.group.faults import Cause
from phalanx.scheduler.runtime.link import Endpoint

_POLL_S = 0.05


class ChildShard(Endpoint):
    """The service that `phalanx shard` runs, on a free loopback port. Each link gets a new one."""

    is_remote = False

    def __init__(self, config: Config) -> None:
        super().__init__("", None)
        # Any user of this machine can reach a loopback port, but only root can read its traffic, so a key is enough.
        self._key = secrets.token_hex(16)
        self.metadata = [("authorization", f"Bearer {self._key}")]
        self._config = config
        self._child: Child | None = None
        self._wire: socket.socket | None = None

    async def open(self) -> None:
        self._wire, theirs = socket.socketpair()
        self.step_socket, their_steps = socket.socketpair()
        with theirs, their_steps:
            self._wire.send(self._key.encode())
            fds = theirs.fileno(), their_steps.fileno()
            arguments = [str(fds[0]), self._config.server.log_level, str(fds[1])]
            self._child = Child("phalanx.shard.service.service", arguments, fds)
        self._wire.setblocking(False)
        if not (port := await self._receive()):
            # It has ended, and `watch` will say how.
            await asyncio.Future()
        self.address = f"127.0.0.1:{port.decode()}"

    async def _receive(self) -> bytes:
        """Nothing, once the service has ended."""
        assert self._wire
        with contextlib.suppress(ConnectionError):
            return await asyncio.get_running_loop().sock_recv(self._wire, 16)
        return b""

    async def watch(self) -> tuple[Cause, str]:
        """Also covers the moments before the service's first heartbeat."""
        clock = WatchClock(self._config.recovery.heartbeat_interval_s)
        running_at = clock()
        while True:
            if self.address:
                await self._receive()
            await asyncio.sleep(0.002 if self.address else _POLL_S)
            if not (child := self._child):
                continue
            if exit := child.exit():
                # A service exits cleanly only when its hold on the scheduler ends.
                why = " because it lost the scheduler, which may have been paused" if child.succeeded else ""
                return Cause.DISCONNECTED, f"its service (pid {child.pid}) {exit}{why}"
            if self.address or not child.is_stopped():
                running_at = clock()
            elif clock() - running_at > self._config.recovery.silence_limit_s:
                return Cause.UNREACHABLE, f"its service (pid {child.pid}) froze while starting"

    async def close(self, gently: bool) -> None:
        """A service stops by itself once its link is closed. If it is killed, the kernel kills its worker."""
        child, listening = self._child, bool(self.address)
        self._child, self.address = None, ""
        for wire in filter(None, (self._wire, self.step_socket)):
            wire.close()
        if not child or (gently and listening and await child.wait(0.5) and child.succeeded):
            return
        try:
            workers = [] if child.exit() else psutil.Process(child.pid).children()
        except psutil.Error:
            workers = []
        child.kill()
        timeout_s = highest_limits(self._config).abort_timeout_s
        await child.wait(timeout_s)
        workers += _kill_orphans(child.pid)
        clock = WatchClock(1)
        while any(map(_is_running, workers)) and clock() < timeout_s:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def child_shards(config: Config) -> list[ChildShard]:
    """One for each rank and each standby."""
    return [ChildShard(config) for _ in range(config.device.tensor_parallel_size + config.recovery.standby)]


def _kill_orphans(parent_pid: int) -> list[psutil.Process]:
    """The kernel spares a worker that is still starting Python, and has yet to bind itself to its service."""
    orphans = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid) if os.getsid(pid) == os.getsid(0) else None
            if process and process.environ().get(PARENT_PID_VARIABLE) == str(parent_pid):
                process.kill()
                orphans.append(process)
    return orphans


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
