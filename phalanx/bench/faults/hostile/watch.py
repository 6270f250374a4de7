"""Probes /live and weighs the server's processes, and ends a server that would endanger the machine."""

import contextlib
import http.client
import signal
import threading
import time
from typing import Self

import psutil

from phalanx.bench.deployment import Deployment, Server

_EVERY_S = 0.1
_PROBE_TIMEOUT_S = 5
_FATAL_GROWTH_BYTES = 4 << 30
_FATAL_LOG_BYTES = 64 << 20


class Watch:
    def __init__(self, deployment: Deployment, server: Server) -> None:
        self._deployment, self._server, self._scheduler = deployment, server, psutil.Process(server.pid)
        self._before = self._resident_bytes()
        self.probes = self.failed_probes = 0
        self.slowest_probe_s = 0.0
        self.scheduler_growth = self.total_growth = 0
        """In bytes, at the peak."""
        self.ended_server = False
        self._done = threading.Event()
        # Apart, so that a silent /live does not hide growth.
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._probe, self._weigh)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _probe(self) -> None:
        """On a new connection each time, as an orchestrator does."""
        while not self._done.wait(_EVERY_S):
            began, status = time.monotonic(), 0
            connection = http.client.HTTPConnection(self._server.address("http"), timeout=_PROBE_TIMEOUT_S)
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/live")
                status = connection.getresponse().status
            self.probes += 1
            self.failed_probes += status != 200
            self.slowest_probe_s = max(self.slowest_probe_s, time.monotonic() - began)

    def _weigh(self) -> None:
        while not self._done.wait(_EVERY_S):
            scheduler, total = (now - before for now, before in zip(self._resident_bytes(), self._before, strict=True))
            self.scheduler_growth = max(self.scheduler_growth, scheduler)
            self.total_growth = max(self.total_growth, total)
            if total > _FATAL_GROWTH_BYTES or self._server.log_bytes() > _FATAL_LOG_BYTES:
                self.ended_server = True
                self._deployment.signal_all(signal.SIGKILL)
                return

    def _resident_bytes(self) -> tuple[int, int]:
        """Of the scheduler, and of it with all that it has started."""
        sizes = {}
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self._scheduler, *self._scheduler.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sizes[process.pid] = process.memory_info().rss
        return sizes.get(self._scheduler.pid, 0), sum(sizes.values())
