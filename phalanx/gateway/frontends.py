"""What a gateway's APIs serve: a frontend for each version in the fleet, and the fleet's status and metrics."""

import asyncio
import contextlib
import importlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from phalanx.errors import UnavailableError
from phalanx.gateway.admin import FleetAdmin
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.fleet import Fleet
from phalanx.gateway.routing.events import ReplicaState
from phalanx.gateway.routing.snapshot import FleetSnapshot
from phalanx.gateway.telemetry.fleet_log import FleetLog
from phalanx.gateway.telemetry.status import describe
from phalanx.gateway.versions import Versions
from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.frontends import Workload
from phalanx.scheduler.api.http.page.document import Role
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.frontend.lane import Lane
from phalanx.scheduler.frontend.prompts import INLINE_CHARACTERS, LONG_CHARACTERS
from phalanx.scheduler.telemetry.call_log import CallLog, current_tenant
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.usage import TenantUsage

T = TypeVar("T")

_WAITING_CHARACTERS = 128 << 20


class FleetFrontends:
    """A gateway's `Frontends`."""

    role: Role = "gateway"

    def __init__(self, config: GatewayConfig, keys: ApiKeys, on_change: Callable[[], object]) -> None:
        self._counters = Counters()
        self.flags = config.server
        self.call_log = CallLog(config.server, self._counters)
        self.history = FleetLog()
        self.fleet = Fleet(config, self._counters, on_change, keys, self.history.note)
        self.versions = Versions(self.fleet, config)
        self.admin = FleetAdmin(self.fleet, self.versions, config)
        self.has_served = self.is_draining = False
        self._run_id = secrets.token_hex(6)
        # Huge bodies queue apart, so that they delay only each other.
        self._lanes = Lane("parse", 2, _WAITING_CHARACTERS), Lane("parse-long", 1, _WAITING_CHARACTERS)

    @property
    def ready_replicas(self) -> int:
        return sum(version.ready_replicas for version in self.fleet.versions)

    @property
    def ready(self) -> bool:
        return self.state == "serving"

    @property
    def state(self) -> str:
        if self.is_draining:
            return "draining"
        if self.versions.is_asleep:
            return "sleeping"
        return "starting" if not self.has_served else "serving" if self.ready_replicas else "recovering"

    @property
    def open_calls(self) -> int:
        return self._counters.open_requests

    def names(self) -> Sequence[str]:
        return self.versions.names()

    def choose(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        return self.versions.choose(model, weights_id).frontend

    def choose_if_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend | None:
        version = self.versions.choose_if_ready(model, weights_id)
        return version.frontend if version else None

    async def choose_when_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        return (await self.versions.choose_when_ready(model, weights_id)).frontend

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        if characters < INLINE_CHARACTERS:
            return work()
        return await self._lanes[characters > LONG_CHARACTERS].run(current_tenant(), characters, work)

    def workload(self, frontend: Frontend) -> Workload:
        """Heartbeats tell of neither waiting tokens nor cache hits, so those are 0."""
        fleet = self._snapshot()
        version = next(version for version in self.fleet.versions if version.frontend is frontend)
        ready = [each.vitals for each in fleet.replicas if each.state is ReplicaState.READY]
        used, total = sum(each.used_tokens for each in ready), sum(each.total_tokens for each in ready)
        return Workload(
            shards=version.shards,
            running=sum(each.running for each in ready),
            waiting=sum(each.waiting for each in ready) + fleet.waiting,
            max_seqs=sum(each.max_seqs for each in ready),
            used_tokens=used,
            total_tokens=total,
            cache_usage=used / max(total, 1),
            waiting_tokens=0,
            generated_tokens=self._counters.generation_tokens,
            cache_hit_rate=0,
        )

    def status(self) -> dict[str, Any]:
        return describe(self.state, self._run_id, self._snapshot(), self.history, self._counters.generation_tokens)

    async def metrics(self, usage: Mapping[str, TenantUsage]) -> bytes:
        # In a thread, since the first import would hold up every stream.
        module = await asyncio.to_thread(importlib.import_module, "phalanx.gateway.telemetry.metrics")
        text: bytes = module.render(self.ready, self._snapshot(), self.history, self._counters, usage)
        return text

    def fail_all(self, reason: str) -> None:
        self.versions.refuse(reason)
        self.versions.fail_waiting()
        self.fleet.fail_all(UnavailableError(reason))

    async def close(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.open_calls:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        for lane in self._lanes:
            lane.close()

    def _snapshot(self) -> FleetSnapshot:
        """A call that waits for a version has no completions yet, and counts as one."""
        snapshot = self.fleet.snapshot()
        return replace(snapshot, waiting=snapshot.waiting + self.versions.waiting.total())
