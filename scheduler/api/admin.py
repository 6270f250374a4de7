"""What the holder of --admin-key can change: a scheduler, or every replica behind a gateway."""

from typing import Literal, Protocol

SleepMode = Literal["wait", "keep", "abort"]
"""What becomes of open requests: they finish first, pause until the server wakes, or end with an error."""

WAKE_TAGS = frozenset({"weights", "kv_cache"})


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
