"""Whether the server says that it is ready and takes requests, including while it drains before a stop."""

import math
from collections.abc import Iterator

from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.events import Action, FailRequests, Refuse, SetReady

_READY_WHILE_CHANGING_S = 3
"""A load balancer that saw a short planned pause would turn requests away for longer than the pause delays them."""


class Availability:
    """After the first stop signal, requests are taken for --drain-delay, and then have --drain-timeout to finish."""

    def __init__(self, config: RecoveryConfig) -> None:
        self.has_timed_out = False
        """A recovery has outlasted --recovery-timeout."""
        self.is_draining = False
        self.hurry = False
        """A second stop signal has come, so the server waits for nothing."""
        self._config = config
        self._refusal = ""
        """Why even a group that serves takes no requests."""
        self._signalled_at = math.inf
        self._is_ready = self._is_stopping = False

    def serve(self) -> Iterator[Action]:
        self.has_timed_out = False
        if not self._is_stopping:
            yield Refuse(self._refusal)

    def refuse(self, reason: str) -> Iterator[Action]:
        """Holds through recoveries, until it is called with no reason."""
        self._refusal = reason
        if not self._is_stopping:
            yield Refuse(reason)

    def set_ready(self, ready: bool) -> SetReady:
        self._is_ready = ready
        return SetReady(ready)

    def on_stop_signal(self, open_requests: int, now: float) -> Iterator[Action]:
        if self.is_draining:
            self.hurry = True
            return
        self.is_draining, self._signalled_at = True, now
        yield self.set_ready(False)
        yield notes.Draining(open_requests=open_requests)

    def has_drained(self, open_requests: int, now: float) -> bool:
        timeout_s = self._config.drain_timeout_s if open_requests else 0
        return self.hurry or now - self._signalled_at >= self._config.drain_delay_s + timeout_s

    def advance(self, summary: str, down_s: float, cause: object, now: float) -> Iterator[Action]:
        """`summary` is the lifecycle's state. While no group serves, `down_s` is the time since the last one did."""
        if summary != "starting" and not self._is_stopping and self.has_drained(0, now):
            self._is_stopping = True
            yield Refuse("The server is stopping.")
        is_brief = summary == "changing" and down_s <= _READY_WHILE_CHANGING_S
        if self._is_ready and summary != "serving" and not is_brief:
            yield self.set_ready(False)
        if summary == "recovering" and down_s > (limit_s := self._config.recovery_timeout_s):
            reason = f"The shards did not recover within {limit_s:g} s of a fault: {cause}"
            if not (self._is_stopping or self.has_timed_out):
                yield Refuse(reason)
            self.has_timed_out = True
            yield FailRequests(reason, arrived_before=now - limit_s)
