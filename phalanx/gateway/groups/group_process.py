"""One life of one group's scheduler: its start, its log, its heartbeats and its end."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any

from phalanx.gateway.groups import child
from phalanx.host.clock import WatchClock
from phalanx.host.logs import LEVELS, log
from phalanx.host.processes import Child
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.device_limits import highest_limits

_POLL_S = 0.05
_STOP_S = 5
_LONGEST_LINE = 1 << 20


class GroupProcess:
    def __init__(
        self, index: int, config: Config, environment: Mapping[str, str], on_change: Callable[[], None]
    ) -> None:
        """Starts the scheduler. `on_change` is called once it has an `address`, and once it has `served`."""
        self.address = ""
        self.served: dict[str, Any] | None = None
        """The fields of its "Serving" line."""
        self._first_error = self._last_output = ""
        self._index, self._config, self._on_change = index, config, on_change
        self._wire, their_wire = socket.socketpair()
        self._output, their_output = os.pipe()
        try:
            with their_wire, open(os.memfd_create("settings"), "w+") as settings:
                json.dump(config.flat(), settings)
                settings.seek(0)
                fd, streams = their_wire.fileno(), {"stdin": settings, "stdout": their_output, "stderr": their_output}
                # With a process group of its own, one signal ends its shards too, even those that are frozen.
                self._child = Child(child.__name__, [str(fd)], [fd], environment, process_group=0, **streams)
        except OSError:
            self._wire.close()
            os.close(self._output)
            raise
        finally:
            os.close(their_output)
        self.pid = self._child.pid
        self._wire.setblocking(False)
        self._relaying = asyncio.create_task(self._relay())

    @property
    def cause(self) -> str:
        """Why it could not start, in its own words."""
        return self._first_error or self._last_output

    async def watch(self) -> str:
        """Returns how the scheduler was lost, as the rest of a sentence."""
        limits, clock = self._config.recovery, WatchClock(1)
        heard_at = clock()
        while not (exit := self._child.exit()):
            with contextlib.suppress(OSError):
                if self._wire.recv(4096):
                    heard_at = clock()
            # By the first limit its shards have given it up. While it starts, imports can hold up its heartbeats.
            is_starting = self.served is None and not self._child.is_stopped()
            if clock() - heard_at > (limit_s := limits.start_timeout_s if is_starting else limits.scheduler_timeout_s):
                return f"was frozen for {limit_s:g} s"
            await asyncio.sleep(_POLL_S)
        return exit

    async def end(self, gently: bool) -> None:
        """Returns once its shards are gone too, so that their memory is free for the next."""
        self._wire.close()
        try:
            # A scheduler that stops by itself reaps its shards, which an init process may not.
            if gently and self.address and not self._child.is_stopped():
                await self._child.wait(_STOP_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        timeout_s = highest_limits(self._config).abort_timeout_s
        await self._child.wait(timeout_s)
        # Each of its processes holds the pipe, so the pipe ends when the last one does.
        await asyncio.wait([self._relaying], timeout=timeout_s)
        self._relaying.cancel()
        # A gateway that is a container's first process inherits the orphans.
        with contextlib.suppress(ChildProcessError):
            while self._child.exit() and os.waitpid(-self.pid, os.WNOHANG)[0]:  # noqa: ASYNC222
                pass

    async def _relay(self) -> None:
        lines = asyncio.StreamReader(_LONGEST_LINE)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(self._output, "rb", buffering=0)
        )
        with contextlib.closing(transport):
            while not lines.at_eof():
                # The reader drops a line that is too long.
                with contextlib.suppress(ValueError):
                    if line := (await lines.readline()).decode(errors="replace").rstrip():
                        self._on_line(line)

    def _on_line(self, line: str) -> None:
        try:
            fields = json.loads(line)
            event, level = str(fields.pop("event")), LEVELS[LEVELS.index(fields.pop("level"))]
        except (ValueError, KeyError, TypeError, AttributeError):
            fields, event, level = {}, line, "warning"
            self._last_output = line
        if level == "error":
            self._first_error = self._first_error or event
        # Tools read the server's state and ports from these fields, and a group's are not the server's.
        stage, address = fields.pop("lifecycle", None), fields.pop("grpc", "")
        for name in ("http", "timestamp"):
            fields.pop(name, None)
        is_ready = stage == "serve" and self.served is None
        message = f"Group {self._index} is ready" if is_ready else f"Group {self._index}: {event}"
        getattr(log, level)(message, **fields | {"group": self._index})
        if is_ready or (address and not self.address):
            self.address, self.served = address, fields if is_ready else None
            self._on_change()
