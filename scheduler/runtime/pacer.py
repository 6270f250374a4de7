"""Keeps streaming out of the way of steps."""

import asyncio
import resource
from collections import deque
from collections.abc import Callable

WRITES_PER_S, LEAST_WRITES_PER_S = 2000, 800
AT_ONCE = 64
LONGEST_WAIT_S = 0.25
_WRITES_OF_A_CALL = 4
"""About what a new call costs beyond the work of its steps."""
_PAUSE_S = 0.01


def _count_sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class Pacer:
    """Writing a response costs many times what scheduling its token does, so streams share a number of writes a second.

    Streams take turns, and a stream's tokens gather in one response while it waits. The rate falls when new calls come,
    or when the loop has no time to sleep. It rises where a stream would otherwise wait longer than LONGEST_WAIT_S.
    """

    def __init__(self, count_sleeps: Callable[[], int] = _count_sleeps) -> None:
        self._turns: deque[Callable[[], None]] = deque()
        self.add = self._turns.append
        self._count_sleeps = count_sleeps
        self._allowed, self._counted_at = float(AT_ONCE), 0.0
        self._arrivals = self._sleeps = 0
        self._timer: asyncio.TimerHandle | None = None

    def after_step(self) -> None:
        """Gives as many turns as are allowed by now. The rest follow, whether or not another step does."""
        loop, turns = asyncio.get_running_loop(), self._turns
        self._earn(loop.time())
        self._allowed -= (count := min(int(self._allowed), len(turns)))
        for _ in range(count):
            turns.popleft()()
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(_PAUSE_S, self.after_step) if turns else None

    def after_arrival(self) -> None:
        self._arrivals += 1

    def _earn(self, now: float) -> None:
        passed_s, sleeps = now - self._counted_at, self._count_sleeps()
        least = max(LEAST_WRITES_PER_S, len(self._turns) / LONGEST_WAIT_S) * passed_s
        spare = WRITES_PER_S * passed_s - _WRITES_OF_A_CALL * self._arrivals if sleeps != self._sleeps else 0
        self._allowed = min(self._allowed + max(least, spare), AT_ONCE)
        self._counted_at, self._arrivals, self._sleeps = now, 0, sleeps
