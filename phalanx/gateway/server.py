"""Assembles and runs a gateway process."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.frontends import FleetFrontends
from phalanx.host.logs import log
from phalanx.host.processes import on_stop_signals
from phalanx.protos import MAX_MESSAGE_BYTES
from phalanx.scheduler.api.ports import Ports, keep_transformers_light, tune_interpreter

_TICK_S, _DRAINING_TICK_S = 1, 0.02
_USUAL_REPLICAS = 128
"""Descriptors are kept for this many at eight each, and a link needs only one."""


class ReplicaSource(Protocol):
    """Finds a gateway's replicas, or runs them."""

    expected: int
    """The gateway begins to serve once this many are ready."""

    def describe(self) -> dict[str, Any]:
        """For the log."""

    async def run(self, on_change: Callable[[Mapping[str, str]], None]) -> None:
        """Until it is cancelled, or raises to stop the gateway. It gives each HOST:PORT with its host's name."""


async def run(config: GatewayConfig, source: ReplicaSource, max_message_bytes: int = MAX_MESSAGE_BYTES) -> int:
    """Takes over the process, and returns its exit code."""
    tune_interpreter()
    keep_transformers_light()
    ports = Ports(config.server, 2 * config.calls.max_queued_requests, _USUAL_REPLICAS, max_message_bytes)
    await _Gateway(config, source, ports).run()
    return 0


class _Gateway:
    """After the first stop signal, calls are taken for --drain-delay, and then have --drain-timeout to finish."""

    def __init__(self, config: GatewayConfig, source: ReplicaSource, ports: Ports) -> None:
        self._config, self._source, self._ports = config, source, ports
        self._changed = asyncio.Event()
        self._frontends = FleetFrontends(config, ports.access.keys, self._changed.set)
        self._started_at, self._signalled_at = time.monotonic(), math.inf
        self._is_ready = self._hurry = False

    async def run(self) -> None:
        frontends, fleet = self._frontends, self._frontends.fleet
        tasks: list[asyncio.Task[None]] = []
        try:
            async with self._ports.serve(frontends, frontends.history.incidents):
                on_stop_signals(self._on_stop_signal)
                self._ports.log_start(**self._source.describe())
                tasks += map(asyncio.create_task, (self._serve(), fleet.run(), self._source.run(fleet.set_replicas)))
                if self._config.server.admin_key:
                    tasks.append(asyncio.create_task(frontends.admin.run()))
                try:
                    for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                        task.result()
                finally:
                    frontends.fail_all("The server is stopping.")
        finally:
            for task in tasks:
                task.cancel()
            await fleet.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self) -> None:
        """Returns once the gateway has drained."""
        frontends = self._frontends
        while True:
            self._changed.clear()
            frontends.versions.update()
            if not frontends.has_served and frontends.ready_replicas >= self._source.expected:
                frontends.has_served, after_s = True, round(time.monotonic() - self._started_at, 3)
                fields = self._source.describe() | self._ports.addresses
                await self._update_health()
                log.info("Serving", **fields, after_s=after_s, lifecycle="serve")
            await self._update_health()
            if self._has_drained():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DRAINING_TICK_S if frontends.is_draining else _TICK_S):
                    await self._changed.wait()

    async def _update_health(self) -> None:
        if self._is_ready != self._frontends.ready:
            self._is_ready = not self._is_ready
            await self._ports.set_ready(self._is_ready)

    def _has_drained(self) -> bool:
        frontends, limits = self._frontends, self._config.calls
        late_s = time.monotonic() - self._signalled_at - limits.drain_delay_s * frontends.has_served
        if late_s < 0 and not self._hurry:
            return False
        frontends.versions.refuse("The server is stopping.")
        if frontends.open_calls and frontends.has_served:
            if late_s < limits.drain_timeout_s and not self._hurry:
                return False
            log.warning(
                "Stopping before every request has finished", open_requests=frontends.open_calls, lifecycle="cut"
            )
        return True

    def _on_stop_signal(self) -> None:
        if self._frontends.is_draining:
            self._hurry = True
        else:
            self._frontends.is_draining, self._signalled_at = True, time.monotonic()
            log.info("Stopping", open_requests=self._frontends.open_calls, lifecycle="drain")
        self._changed.set()
