"""The run loop and the retry policy of a batch: many requests to one server, over gRPC or HTTP."""

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

PATIENCE_S = 600
"""How long a server may refuse every request. This is twice its default --recovery-timeout."""
_PAUSE_S = 0.05
_GROWTH_PER_ANSWER = 0.25


@dataclass(frozen=True)
class Retry:
    """The outcome of an attempt that the server did not take."""

    patience_s: float = math.inf
    """Once the server has answered nothing for this long, all requests that are left end with `failure`."""
    failure: Any = None
    is_full: bool = False
    """The server's queue is full, perhaps of this batch's own requests."""
    at_once: bool = False
    """Another address is still to be tried, so the batch need not slow down."""


class Transport(Protocol):
    def start(self, number: int, request: Any) -> None: ...

    def wait(self, timeout_s: float) -> tuple[int, Any] | None:
        """The number and the outcome of the next attempt to end, or None after the timeout."""

    def close(self) -> None:
        """Cancels the attempts that are open."""


def run_requests(
    connect: Callable[[], Transport], requests: Iterable[tuple[int, Any]], window: int
) -> Generator[tuple[int, Any]]:
    """Yields each request's number and outcome as it finishes. Closing the generator cancels the other requests.

    At most `window` requests are open. An exception in place of a request is passed on as that request's outcome.
    A thread drives the transport, because a KeyboardInterrupt inside gRPC can leave a channel that never closes, and so
    that a slow reader of the results does not hold up the requests.
    """
    results: queue.SimpleQueue[tuple[int, Any] | Exception | None] = queue.SimpleQueue()
    cancelled = threading.Event()

    def drive() -> None:
        try:
            with contextlib.closing(connect()) as transport:
                for result in _outcomes(transport, iter(requests), window, cancelled):
                    results.put(result)
        except Exception as error:
            results.put(error)
        results.put(None)

    thread = threading.Thread(target=drive, name="phalanx-batch", daemon=True)
    try:
        thread.start()
        while True:
            # A signal that another thread takes does not end a wait, so each wait is short.
            with contextlib.suppress(queue.Empty):
                if (result := results.get(timeout=0.1)) is None:
                    return
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        cancelled.set()
        if thread.is_alive():
            thread.join(10)


def _outcomes(
    transport: Transport, fresh: Iterator[tuple[int, Any]], window: int, cancelled: threading.Event
) -> Iterator[tuple[int, Any]]:
    """A retry narrows the window to the requests that are open, to spare the server. Answers and pauses widen it."""
    open_requests, again = dict[int, Any](), deque[tuple[int, Any]]()
    limit, answered_at, failure = float(window), time.monotonic(), None
    while not cancelled.is_set():
        has_room = failure is not None or len(open_requests) + 1 <= limit
        if has_room and (item := again.popleft() if again else next(fresh, None)):
            number, request = item
            if isinstance(request, Exception):
                yield item
            elif failure is not None:
                yield number, failure
            else:
                open_requests[number] = request
                transport.start(number, request)
        elif has_room and not open_requests:
            return
        elif (ended := transport.wait(_PAUSE_S)) is None:
            limit = min(limit + 1, window)
        elif isinstance(retry := ended[1], Retry):
            again.append((ended[0], open_requests.pop(ended[0])))
            limit = limit if retry.at_once else min(limit, len(open_requests))
            waits_for_itself = retry.is_full and open_requests
            if failure is None and not waits_for_itself and time.monotonic() - answered_at >= retry.patience_s:
                failure = retry.failure
        else:
            del open_requests[ended[0]]
            limit, answered_at = min(limit + _GROWTH_PER_ANSWER, window), time.monotonic()
            yield ended
