"""Has gRPC calls that arrive close together at a busy server start together."""

import asyncio
from collections.abc import Callable

BUSY_CALLS = 32
_CLOSE_S = 0.002
_GATHER_S = 0.005


class Crowds:
    """A call passes through much code once, and that takes several times as long from cold processor caches.

    gRPC hands over one call at a time. Calls that start together go through each stage back to back, and a busy
    server's next step is some milliseconds away in any case.
    """

    def __init__(self, open_calls: Callable[[], int]) -> None:
        self._open_calls = open_calls
        self._last_at = 0.0
        self._gathering: asyncio.Event | None = None

    async def join(self) -> None:
        loop = asyncio.get_running_loop()
        before, self._last_at = self._last_at, loop.time()
        if not self._gathering:
            if self._last_at - before > _CLOSE_S or self._open_calls() < BUSY_CALLS:
                return
            self._gathering = asyncio.Event()
            loop.call_later(_GATHER_S, self._release, self._gathering)
        await self._gathering.wait()

    def _release(self, gathering: asyncio.Event) -> None:
        self._gathering = None
        gathering.set()
