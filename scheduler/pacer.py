"""Keeps streaming out of the way of steps."""

import asyncio
from collections import deque
from collections.abc import Callable

_FEW = 32
_AT_ONCE = 8
_QUIET_S = 0.01


class Pacer:
    """Writing a response costs many times what scheduling its token does, so streams take turns between steps.

    A few are all written to at once. Of many, some are, and the rest follow if no step comes soon. When steps leave
    too little time, a stream's tokens go several to a response, and the shards are not kept waiting.
    """

    def __init__(self) -> None:
        self._turns: deque[Callable[[], None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self.add = self._turns.append

    def after_step(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._take_turns(_QUIET_S)

    def _take_turns(self, pause_s: float) -> None:
        for _ in range(_AT_ONCE if len(self._turns) > _FEW else len(self._turns)):
            self._turns.popleft()()
        self._timer = asyncio.get_running_loop().call_later(pause_s, self._take_turns, 0) if self._turns else None
