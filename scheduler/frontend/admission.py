"""Limits open completions, including those outside the engine's queue: being prepared, or finished and unread."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from phalanx.errors import OverloadedError
from phalanx.scheduler.config import BatchConfig
from phalanx.scheduler.engine.shares import has_room
from phalanx.scheduler.runtime.door import Served


class Admission:
    def __init__(self, config: BatchConfig, served: Callable[[], Served]) -> None:
        self._config, self._served = config, served
        self._open = Counter[str]()
        """By tenant: completions, from before they are tokenised until they have been read."""
        self._idle = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, tenant: str, count: int) -> Iterator[None]:
        limit = 2 * (self._config.max_queued_requests + self._served().placement.limits.max_seqs)
        if not has_room(limit, self._open, tenant, count):
            total = self._open.total()
            raise OverloadedError(f"{total:,} requests are open; try later, or raise --max-queued-requests.")
        self._open[tenant] += count
        try:
            yield
        finally:
            self._open[tenant] -= count
            if not self._open[tenant]:
                del self._open[tenant]
            self._idle.set()

    async def wait_until_idle(self) -> None:
        while self._open:
            self._idle.clear()
            await self._idle.wait()
