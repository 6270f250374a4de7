"""Whether the server says that it is ready, and whether it takes requests."""

import math
from collections.abc import Iterator

from phalanx.scheduler.config import Config
from phalanx.scheduler.group.drain import Drain
from phalanx.scheduler.group.events import Action, FailRequests, Refuse, SetReady

_READY_WHILE_CHANGING_S = 3
"""A balancer that saw a short planned pause would turn requests away for longer than the pause holds them up."""


class Availability:
    def __init__(self, config: Config, drain: Drain) -> None:
        self.has_timed_out = False
        """A recovery has outlasted --recovery-timeout."""
        self._config = config
        self._drain = drain
        self._is_ready = self._is_stopping = False

    def serve(self) -> Iterator[Action]:
        self.has_timed_out = False
        if not self._is_stopping:
            yield Refuse("")

    def set_ready(self, ready: bool) -> SetReady:
        self._is_ready = ready
        return SetReady(ready)

    def advance(self, summary: str, down_s: float, cause: object, now: float) -> Iterator[Action]:
        """`down_s` is the time since a group last served, if none does now."""
        if summary != "starting" and not self._is_stopping and self._drain.refuses_requests(now):
            self._is_stopping = True
            yield Refuse("The server is stopping.")
        is_brief = summary == "changing" and down_s <= _READY_WHILE_CHANGING_S
        if self._is_ready and summary != "serving" and not is_brief:
            yield self.set_ready(False)
        if summary == "recovering" and down_s > (limit_s := self._config.recovery.recovery_timeout_s):
            reason = f"The shards did not recover within {limit_s:g} s of a fault: {cause}"
            if not (self._is_stopping or self.has_timed_out):
                yield Refuse(reason)
            self.has_timed_out = True
            yield FailRequests(reason, arrived_before=now - limit_s)

    @staticmethod
    def close(reason: str) -> Iterator[Action]:
        yield Refuse(reason)
        yield FailRequests(reason, arrived_before=math.inf)
