"""Time for deadlines on other processes."""

import asyncio
import time
from collections.abc import Awaitable, Callable


class WatchClock:
    """Seconds that this process was awake to watch. It must be read more often than `longest_gap_s`.

    A longer gap means that the watcher itself was paused or starved, which is not held against the watched.
    """

    def __init__(self, longest_gap_s: float, source: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap_s = longest_gap_s
        self._source = source
        self._read_at = source()
        self._now = 0.0

    def __call__(self) -> float:
        previous, self._read_at = self._read_at, self._source()
        self._now += min(self._read_at - previous, self._longest_gap_s)
        return self._now


class Interruption:
    """Interrupts its block with the error that `watch` returns. Most blocks end before `watch` starts, at `after_s`.

    Until then it costs only a timer, which is far less than a task.
    """

    def __init__(self, after_s: float, watch: Callable[[], Awaitable[Exception]]) -> None:
        self._after_s, self._watch = after_s, watch
        self._error: Exception | None = None

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancellations = task, task.cancelling()
        self._pending: asyncio.TimerHandle | asyncio.Task[None] = task.get_loop().call_later(self._after_s, self._begin)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._pending.cancel()
        # A cancellation from elsewhere stands.
        if self._error and self._task.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
            raise self._error from None

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._interrupt())

    async def _interrupt(self) -> None:
        self._error = await self._watch()
        self._task.cancel()
