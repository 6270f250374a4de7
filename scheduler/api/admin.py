"""What the holder of --admin-key can change: a scheduler, or every replica behind a gateway."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Protocol, cast, get_args

from phalanx.errors import ConfigError, InvalidRequestError, require
from phalanx.scheduler.group.events import WAKE_TAGS, SleepMode

_LONGEST_TEXT = 4096


class Admin(Protocol):
    """The APIs check the form of each argument first. An empty `model` is the only model that is served.

    A refusal is an InvalidRequestError or a ConfigError, and changes nothing. A change goes on if its caller leaves.
    """

    async def load_adapter(self, name: str, path: str, replace: bool = False, model: str = "") -> None: ...

    async def unload_adapter(self, name: str) -> None:
        """Raises NotFoundError if no adapter has that name."""

    async def update_weights(self, path: str, model: str = "") -> str:
        """Returns the id of the new weights, once new calls get them."""

    async def sleep(self, level: int = 1, mode: SleepMode = "wait") -> None:
        """Returns once the memory is free."""

    async def wake_up(self, tags: frozenset[str] = WAKE_TAGS) -> None:
        """The server sleeps until all of WAKE_TAGS have been named. The call that wakes it returns once it is ready."""

    async def is_sleeping(self) -> bool: ...


class CheckedAdmin:
    """What the APIs call. It checks the form of each argument, and makes a bad file the caller's fault."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    async def load_adapter(self, name: str, path: str, replace: bool, model: str) -> None:
        with _as_refusal("path"):
            await self._admin.load_adapter(_text(name, "name"), _text(path, "path"), replace, model)

    async def unload_adapter(self, name: str) -> None:
        with _as_refusal("name"):
            await self._admin.unload_adapter(_text(name, "name"))

    async def update_weights(self, path: str, model: str) -> str:
        with _as_refusal("model_path"):
            return await self._admin.update_weights(_text(path, "model_path"), model)

    async def sleep(self, level: int | str, mode: str) -> None:
        require(level in (1, 2), "level", f"{level!r:.40}", "1 or 2")
        require(mode in ("", *get_args(SleepMode)), "mode", f"{mode!r:.40}", "wait, keep or abort")
        with _as_refusal():
            await self._admin.sleep(int(level), cast(SleepMode, mode or "wait"))

    async def wake_up(self, tags: Iterable[str]) -> None:
        for tag in (named := frozenset(tags)):
            require(tag in WAKE_TAGS, "One of the tags", f"{tag!r:.40}", "weights or kv_cache")
        with _as_refusal():
            await self._admin.wake_up(named or WAKE_TAGS)

    async def is_sleeping(self) -> bool:
        return await self._admin.is_sleeping()


def _text(value: str, field: str) -> str:
    """Names and paths reach logs and system calls."""
    if not (0 < len(value) <= _LONGEST_TEXT and value.isprintable()):
        raise InvalidRequestError(f"The {field} must have from 1 to {_LONGEST_TEXT:,} printable characters.", field)
    return value


@contextlib.contextmanager
def _as_refusal(field: str | None = None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise InvalidRequestError(str(error), field) from None
