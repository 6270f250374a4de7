"""Holds requests while the server starts, for as long as --wait-for-start says."""

import asyncio
import contextlib

from phalanx.errors import UnavailableError


class Start:
    """A balancer goes on sending to a scheduler that was restarted between two of its checks."""

    def __init__(self, wait_s: float) -> None:
        self._wait_s = wait_s
        self._is_over = asyncio.Event()
        self._has_failed = False

    def end(self, is_ready: bool) -> None:
        """Only the first call counts."""
        self._has_failed |= not (is_ready or self._is_over.is_set())
        self._is_over.set()

    async def wait(self) -> None:
        if self._wait_s and not self._is_over.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._wait_s):
                    await self._is_over.wait()
        if self._has_failed:
            raise UnavailableError("The server stopped before it was ready.")
