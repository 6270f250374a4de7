"""Whether, where and when a call is made again. No I/O."""

import time

import grpc

from phalanx.client.routes import Route, Routes
from phalanx.errors import DeadlineError, PhalanxError, UnavailableError
from phalanx.net.rpc import STATUS_CODES

_ERRORS = {code: error for error, code in STATUS_CODES.items()}
# Behind a proxy, a server that died can show as any of these.
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1


class Attempts:
    def __init__(self, routes: Routes, timeout_s: float | None, failover_s: float) -> None:
        self._routes = routes
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._failover_s = failover_s
        self._untried = routes.order()
        self._reason: PhalanxError | None = None
        self._failing_since: float | None = None
        self._pause_s = _FIRST_PAUSE_S

    @property
    def route(self) -> Route:
        return self._untried[0]

    @property
    def options(self) -> dict[str, object]:
        """For a stub's method."""
        timeout_s = None if self._deadline is None else self._deadline - time.monotonic()
        return {"timeout": timeout_s, "metadata": self._routes.metadata}

    def progress(self) -> None:
        self._reason, self._failing_since, self._pause_s = None, None, _FIRST_PAUSE_S

    def error_of(self, failure: grpc.RpcError) -> PhalanxError:
        details = failure.details() or failure.code().name
        if _is_unreachable(failure):
            details = f"No server answers at {self.route.address}: {details.rpartition(': ')[2]}."
        return _ERRORS.get(failure.code(), PhalanxError)(details)

    def after(self, failure: grpc.RpcError | None) -> float:
        """Returns the pause before the next attempt, or raises. None is a stream that ended too soon."""
        error = self.error_of(failure) if failure else UnavailableError("The stream ended before the completion did.")
        unreachable = bool(failure and _is_unreachable(failure))
        if (failure and failure.code() not in _LOST) or self._routes.is_closed:
            raise error from failure
        # What a server said explains more than that it has gone since.
        is_first = self._reason is None
        self._reason = self._reason if unreachable and self._reason else error
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        del self._untried[0]
        if self._untried:
            return 0
        never_there = unreachable and is_first
        if never_there or now + self._pause_s > self._failing_since + self._failover_s:
            raise self._reason from failure
        if self._deadline is not None and now + self._pause_s > self._deadline:
            raise DeadlineError(f"The deadline passed, after this: {self._reason}") from failure
        self._untried = self._routes.order()
        pause_s, self._pause_s = self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return pause_s


def _is_unreachable(failure: grpc.RpcError) -> bool:
    details = (failure.details() or "").lower()
    return details.startswith(("failed to connect", "connections to all backends failing", "errors resolving"))
