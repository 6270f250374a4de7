"""The changes that an operator makes to a running scheduler: adapters, new weights, and sleep."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace as replace_fields
from typing import Any, TypeVar

from phalanx.errors import ConfigError, InvalidRequestError, NotFoundError, PhalanxError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.host.logs import log
from phalanx.scheduler import loading, new_weights
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.group import events
from phalanx.scheduler.group.lifecycle import Lifecycle
from phalanx.scheduler.group.weights.adapter_fit import check_fit
from phalanx.scheduler.model import Model
from phalanx.scheduler.text.tokenizer import Tokenizer

_T = TypeVar("_T")
_MOST_ADAPTERS = 4096
_STOPPING = "The server is stopping."


class Control:
    """Implements the APIs' `Admin`. Updates, sleeps and wakes take turns, and so do changes of adapters."""

    def __init__(
        self,
        config: ModelConfig,
        lifecycle: Lifecycle,
        on_event: Callable[[events.Event], None],
        on_adapters: Callable[[], None],
    ) -> None:
        self.adapters: Mapping[str, Adapter] = {}
        """Replaced at each change, so that another thread can read it."""
        self._tokenizer: Tokenizer | None = None
        self._config = config
        self._lifecycle = lifecycle
        self._on_event = on_event
        self._on_adapters = on_adapters
        self._group_turn, self._adapter_turn = asyncio.Lock(), asyncio.Lock()
        self._answer: asyncio.Future[str | PhalanxError] | None = None
        self._woken_tags: frozenset[str] = frozenset()
        self._tasks: set[asyncio.Task[Any]] = set()

    def on_model(self, model: Model, tokenizer: Tokenizer) -> None:
        self.adapters, self._tokenizer = {adapter.name: adapter for adapter in model.first_adapters}, tokenizer

    def on_answer(self, result: str | PhalanxError) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(result)

    def on_exit(self) -> None:
        self.on_answer(UnavailableError(_STOPPING))

    async def load_adapter(self, name: str, path: str, replace: bool = False, model: str = "") -> None:
        async def load() -> None:
            served = self._served(model)
            if name in self.adapters and not replace:
                raise InvalidRequestError(f"The adapter {name!r} is loaded already; unload it, or set load_inplace.")
            if name not in self.adapters and len(self.adapters) >= _MOST_ADAPTERS:
                raise InvalidRequestError(f"The server has {_MOST_ADAPTERS:,} adapters, and takes no more; unload one.")
            adapter = await asyncio.to_thread(loading.load_adapter, name, path, served, self._config)
            assert self._lifecycle.placement
            check_fit(adapter, self._lifecycle.placement.adaptable)
            adapters = {**self.adapters, name: adapter}
            if (total := sum(each.size_bytes for each in adapters.values())) > self._config.lora_memory_bytes:
                raise ConfigError(
                    f"With {name!r}, the adapters would take {total:,} bytes; unload one, or raise --lora-memory-bytes."
                )
            self._set_adapters(adapters)
            log.info("An adapter was loaded", adapter=name, digest=adapter.digest[:16], rank=adapter.rank)

        await self._in_turn(self._adapter_turn, load)

    async def unload_adapter(self, name: str) -> None:
        async def unload() -> None:
            self._served()
            if name not in self.adapters:
                raise NotFoundError(f"There is no adapter {name[:200]!r}.", "lora_name")
            self._set_adapters({other: adapter for other, adapter in self.adapters.items() if other != name})
            log.info("An adapter was unloaded", adapter=name)

        await self._in_turn(self._adapter_turn, unload)

    async def update_weights(self, path: str, model: str = "") -> str:
        async def update() -> str:
            served = self._served(model)
            assert self._tokenizer
            found = await asyncio.to_thread(new_weights.load_new_weights, path, served, self._tokenizer, self._config)
            # A server that began with dummy weights has no key.
            found = replace_fields(found, pin_key=found.pin_key or secrets.token_bytes(16))
            return await self._ask(events.UpdateWeights(found))

        return await self._in_turn(self._group_turn, update)

    async def sleep(self, level: int = 1, mode: events.SleepMode = "wait") -> None:
        async def sleep() -> None:
            self._woken_tags = frozenset()
            if not ((sleeper := self._lifecycle.sleeper).level and sleeper.has_freed_all):
                # Every level frees the same memory here, and 0 would mean that the server is awake.
                await self._ask(events.FallAsleep(max(level, 1), mode))

        await self._in_turn(self._group_turn, sleep)

    async def wake_up(self, tags: frozenset[str] = events.WAKE_TAGS) -> None:
        async def wake() -> None:
            self._woken_tags |= tags
            if self._lifecycle.sleeper.level and self._woken_tags >= events.WAKE_TAGS:
                # If this fails, the next try names every tag again.
                self._woken_tags = frozenset()
                await self._ask(events.WakeUp())

        await self._in_turn(self._group_turn, wake)

    async def is_sleeping(self) -> bool:
        return bool(self._lifecycle.sleeper.level)

    def _served(self, name: str = "") -> Model:
        lifecycle = self._lifecycle
        if lifecycle.is_stopping:
            raise UnavailableError(_STOPPING)
        if not (lifecycle.has_served and lifecycle.model):
            raise UnavailableError("The server is still starting.")
        if name and name not in self._config.served_names:
            raise NotFoundError(f"The model {name[:200]!r} is not served here.", "model")
        return lifecycle.weights.current.source or lifecycle.model

    def _set_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self.adapters = adapters
        self._on_adapters()

    async def _ask(self, event: events.Event) -> str:
        self._served()
        self._answer = asyncio.get_running_loop().create_future()
        self._on_event(event)
        if isinstance(result := await self._answer, PhalanxError):
            raise result
        return result

    async def _in_turn(self, turn: asyncio.Lock, change: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """A caller that leaves gives up its place in the queue. A change that has begun goes on."""
        await turn.acquire()

        def done(task: asyncio.Task[_T]) -> None:
            turn.release()
            self._tasks.discard(task)
            # Nobody else reads the error if the caller has left.
            task.cancelled() or task.exception()

        self._tasks.add(task := asyncio.create_task(change()))
        task.add_done_callback(done)
        return await asyncio.shield(task)
