"""Keeps streaming out of the way of steps."""

import asyncio
from collections import deque
from collections.abc import Callable

WRITES_PER_S = 2500
AT_ONCE = 64
LONGEST_WAIT_S = 0.25
_WRITES_OF_A_CALL = 4
"""About what a new call costs beyond the work of its steps."""
_PAUSE_S = 0.01


class Pacer:
    """Writing a response costs many times what scheduling its token does, so streams share a number of writes a second.

    Streams take turns, and a stream's tokens gather in one response while it waits. New calls use up part of the
    number. The rate rises where a stream would otherwise wait longer than LONGEST_WAIT_S.
    """

    def __init__(self) -> None:
        self._turns: deque[Callable[[], None]] = deque()
        self.add = self._turns.append
        self._allowed, self._counted_at, self._arrivals = float(AT_ONCE), 0.0, 0
        self._timer: asyncio.TimerHandle | None = None

    def after_step(self) -> None:
        """Gives as many turns as are allowed by now. The rest follow, whether or not another step does."""
        loop, turns = asyncio.get_running_loop(), self._turns
        passed_s = (now := loop.time()) - self._counted_at
        earned = max(
            WRITES_PER_S * passed_s - _WRITES_OF_A_CALL * self._arrivals, len(turns) * passed_s / LONGEST_WAIT_S
        )
        allowed = min(self._allowed + earned, AT_ONCE)
        count = min(int(allowed), len(turns))
        self._allowed, self._counted_at, self._arrivals = allowed - count, now, 0
        for _ in range(count):
            turns.popleft()()
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(_PAUSE_S, self.after_step) if turns else None

    def after_arrival(self) -> None:
        self._arrivals += 1
