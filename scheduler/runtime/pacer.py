"""Keeps streaming out of the way of steps."""

import asyncio
from collections import deque
from collections.abc import Callable

_FEW = 32
_AFTER_A_STEP = 8
_WHILE_QUIET = 16
_AFTER_A_STEP_S = 0.003
_AFTER_AN_ARRIVAL_S = 0.001


class Pacer:
    """Writing a response costs many times what scheduling its token does, so streams take turns between steps.

    A few are all written to at once. Of many, some are, and the rest fill the time until the next step ends. When steps
    leave too little, a stream's tokens go several to a response, and the shards are not kept waiting.
    """

    def __init__(self) -> None:
        self._turns: deque[Callable[[], None]] = deque()
        self._next: asyncio.Handle | None = None
        self.add = self._turns.append

    def after_step(self) -> None:
        self._take_turns(_AFTER_A_STEP if len(self._turns) > _FEW else _FEW)
        self._pause(_AFTER_A_STEP_S)

    def after_arrival(self) -> None:
        """gRPC takes in calls one at a time, and more may be waiting."""
        self._pause(_AFTER_AN_ARRIVAL_S)

    def _pause(self, pause_s: float) -> None:
        """For work that takes the loop several turns, each of which writes would lengthen."""
        if self._next:
            self._next.cancel()
        self._next = asyncio.get_running_loop().call_later(pause_s, self._carry_on) if self._turns else None

    def _carry_on(self) -> None:
        self._take_turns(_WHILE_QUIET)
        self._next = asyncio.get_running_loop().call_soon(self._carry_on) if self._turns else None

    def _take_turns(self, most: int) -> None:
        for _ in range(min(most, len(self._turns))):
            self._turns.popleft()()
