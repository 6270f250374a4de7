"""What the APIs serve: a scheduler's one model, or each version of each model behind a gateway."""

import asyncio
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from phalanx.errors import NotFoundError
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.telemetry.call_log import CallLog
from phalanx.scheduler.telemetry.usage import TenantUsage

T = TypeVar("T")


class Frontends(Protocol):
    flags: ServerConfig
    call_log: CallLog

    @property
    def ready(self) -> bool: ...

    @property
    def state(self) -> str:
        """One word, such as serving or draining."""

    @property
    def open_calls(self) -> int: ...

    def names(self) -> Sequence[str]:
        """Those that a call may give as its model."""

    def choose(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """Raises if there is none. The frontend stays open until the current task, which serves the call, has ended."""

    def choose_if_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend | None:
        """For a call that generates. None means that the call has to wait, in `choose_when_ready`."""

    async def choose_when_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """For a call that generates. It may wait for as long as a recovery may take."""

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        """`Frontend.off_loop`, for work that comes before a call's model is known."""

    def status(self) -> dict[str, Any]: ...

    async def metrics(self, usage: Mapping[str, TenantUsage]) -> bytes: ...

    async def close(self, timeout_s: float) -> None:
        """Gives slow readers that long."""


class OneFrontend:
    """A scheduler's."""

    def __init__(self, frontend: Frontend) -> None:
        self.flags = frontend.config.server
        self.call_log = frontend.call_log
        self._frontend = frontend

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
        return self._frontend.config.model.served_names

    def choose(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        if model and model not in self.names():
            raise no_such_model(model, self.names())
        if weights_id and weights_id != (ours := self._frontend.served().placement.weights_id):
            raise no_such_weights(weights_id, [ours])
        return self._frontend

    def choose_if_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        """During a recovery, a call waits in the engine's queue."""
        return self.choose(model, weights_id)

    async def choose_when_ready(self, model: str | None = None, weights_id: str | None = None) -> Frontend:
        return self.choose(model, weights_id)

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        return await self._frontend.off_loop(characters, work)

    def status(self) -> dict[str, Any]:
        return self._frontend.status()

    async def metrics(self, usage: Mapping[str, TenantUsage]) -> bytes:
        # In a thread, since the first import would hold up a step.
        module = await asyncio.to_thread(importlib.import_module, "phalanx.scheduler.telemetry.metrics")
        of_tenants: bytes = module.render_usage(self._frontend.config, usage)
        return self._frontend.metrics() + of_tenants

    async def close(self, timeout_s: float) -> None:
        await self._frontend.close(timeout_s)


def no_such_model(asked: str, names: Iterable[str]) -> NotFoundError:
    return NotFoundError(f"The model {asked[:200]!r} does not exist; this server has {', '.join(names)}.", "model")


def no_such_weights(asked: str, weights_ids: Iterable[str]) -> NotFoundError:
    return NotFoundError(
        f"The request needs the weights {asked[:64]}, and this server has {', '.join(weights_ids)}: another model, "
        "or another version of it.",
        "weights_id",
    )
