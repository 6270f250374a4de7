"""What the APIs serve: a scheduler's one model, or each version of each model behind a gateway."""

import asyncio
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.api.admin import Admin
from phalanx.scheduler.api.http.page.document import Role
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.telemetry.call_log import CallLog
from phalanx.scheduler.telemetry.usage import TenantUsage

T = TypeVar("T")


class Workload(NamedTuple):
    """Of a group, or of all the replicas that a frontend sends its requests to."""

    shards: int
    """In one group."""
    running: int
    waiting: int
    max_seqs: int
    used_tokens: int
    total_tokens: int
    """In the KV cache."""
    cache_usage: float
    waiting_tokens: int
    generated_tokens: int
    cache_hit_rate: float


class Frontends(Protocol):
    role: Role
    flags: ServerConfig
    call_log: CallLog

    @property
    def admin(self) -> Admin: ...

    @property
    def ready(self) -> bool: ...

    @property
    def state(self) -> str:
        """One word, such as serving or draining."""

    @property
    def open_calls(self) -> int: ...

    def names(self) -> Sequence[str]:
        """Those that a call may give as its model: the base models', and then the adapters'."""

    def choose(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """Raises if there is none. The frontend stays open until the current task, which serves the call, has ended."""

    def choose_if_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend | None:
        """For a call that runs the model. None means that the call has to wait, in `choose_when_ready`."""

    async def choose_when_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """For a call that runs the model. It may wait for as long as a recovery may take."""

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        """`Frontend.off_loop`, for work that comes before a call's model is known."""

    def workload(self, frontend: Frontend) -> Workload: ...

    def status(self) -> dict[str, Any]: ...

    async def metrics(self, usage: Mapping[str, TenantUsage]) -> bytes: ...

    async def close(self, timeout_s: float) -> None:
        """Gives slow readers that long."""


class OneFrontend:
    """A scheduler's."""

    role: Role = "scheduler"

    def __init__(self, frontend: Frontend) -> None:
        self.flags = frontend.config.server
        self.call_log = frontend.call_log
        self._frontend = frontend

    @property
    def admin(self) -> Admin:
        return self._frontend.own_door.admin

    @property
    def ready(self) -> bool:
        return self._frontend.ready

    @property
    def state(self) -> str:
        return self._frontend.snapshot().group.state

    @property
    def open_calls(self) -> int:
        return self._frontend.open_calls

    def names(self) -> Sequence[str]:
        return self._frontend.names()

    def choose(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        if weights_id or (model and model not in self._frontend.config.model.served_names):
            self._frontend.variant(model, weights_id)
        return self._frontend

    def choose_if_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """During a recovery, a call waits in the engine's queue."""
        return self.choose(model, weights_id)

    async def choose_when_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        return self.choose(model, weights_id)

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        return await self._frontend.off_loop(characters, work)

    def workload(self, frontend: Frontend) -> Workload:
        snapshot = frontend.snapshot()
        load = snapshot.load
        return Workload(
            shards=len(snapshot.group.shards),
            running=load.running,
            waiting=load.waiting,
            max_seqs=snapshot.group.max_seqs,
            used_tokens=load.used_blocks * BLOCK_SIZE // load.cache_groups,
            total_tokens=load.total_blocks * BLOCK_SIZE // load.cache_groups,
            cache_usage=load.cache_usage,
            waiting_tokens=load.waiting_tokens,
            generated_tokens=load.generated_tokens,
            cache_hit_rate=load.running_cached_tokens / max(1, load.running_prompt_tokens),
        )

    def status(self) -> dict[str, Any]:
        return self._frontend.status()

    async def metrics(self, usage: Mapping[str, TenantUsage]) -> bytes:
        # In a thread, since the first import would hold up a step.
        module = await asyncio.to_thread(importlib.import_module, "phalanx.scheduler.telemetry.metrics")
        of_tenants: bytes = module.render_usage(self._frontend.config, usage)
        return self._frontend.metrics() + of_tenants

    async def close(self, timeout_s: float) -> None:
        await self._frontend.close(timeout_s)
