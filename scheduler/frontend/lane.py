"""Threads for work on text, which tenants share."""

import asyncio
import contextvars
import functools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from phalanx.errors import OverloadedError
from phalanx.scheduler.engine.shares import has_room

T = TypeVar("T")


class Lane:
    """A tenant has no more jobs at the threads than there are threads, so another's waits for only that many."""

    def __init__(self, name: str, threads: int, most_characters: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._threads, self._most_characters = threads, most_characters
        self._characters = Counter[str]()
        """By tenant, of the jobs that wait or run."""
        self._turns: dict[str, asyncio.Semaphore] = {}

    async def run(self, tenant: str, characters: int, work: Callable[[], T]) -> T:
        """`characters` must be positive. A job of any size is taken while its tenant has room for one more."""
        if not has_room(self._most_characters, self._characters, tenant):
            raise OverloadedError("Too much text is waiting to be tokenised; try later.")
        self._characters[tenant] += characters
        try:
            async with self._turns.setdefault(tenant, asyncio.Semaphore(self._threads)):
                in_context = functools.partial(contextvars.copy_context().run, work)
                return await asyncio.get_running_loop().run_in_executor(self._executor, in_context)
        finally:
            self._characters[tenant] -= characters
            if not self._characters[tenant]:
                del self._characters[tenant], self._turns[tenant]

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
