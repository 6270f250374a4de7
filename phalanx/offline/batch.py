"""Makes many calls to a server, with a bounded number open."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import grpc

from phalanx.client import Client
from phalanx.client.attempts import Attempts
from phalanx.errors import OverloadedError, PhalanxError

_RETRY_S = 0.2
_OVERLOADED_S = 300
_END = object()

_Item = tuple[int, Any, Attempts]


def call_all(
    connect: Callable[[], Client],
    method: str,
    requests: Iterable[tuple[int, Any]],
    window: int,
    timeout_s: float | None = None,
) -> Generator[tuple[int, Any]]:
    """Yields each request's number with its response or PhalanxError, as they finish. Closing it cancels the rest.

    A thread makes the calls, because a KeyboardInterrupt inside gRPC can leave a channel that never closes. The channel
    lasts only as long as the batch, so that a later fork of the caller inherits none.
    """
    batch = _Batch(method, iter(requests), window, timeout_s)
    thread = threading.Thread(target=batch.run, args=(connect,), name="phalanx-batch", daemon=True)
    try:
        thread.start()
        while True:
            try:
                # A signal that another thread takes does not end a wait.
                result = batch.results.get(timeout=0.1)
            except queue.Empty:
                continue
            if result is _END:
                return
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        batch.cancel()
        if thread.is_alive():
            thread.join(10)


class _Batch:
    def __init__(self, method: str, requests: Iterator[tuple[int, Any]], window: int, timeout_s: float | None) -> None:
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._method, self._requests, self._window, self._timeout_s = method, requests, window, timeout_s
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        self._finished.put(_END)

    def run(self, connect: Callable[[], Client]) -> None:
        try:
            with connect() as client:
                self._call(client)
        except Exception as error:
            self.results.put(error)
        self.results.put(_END)

    def _call(self, client: Client) -> None:
        """A full queue or a lost server narrows the window, and each response widens it again."""
        fresh = ((number, request, client._attempts(self._timeout_s)) for number, request in self._requests)
        again: deque[_Item] = deque()
        open_calls, limit, progress_at = 0, self._window, time.monotonic()
        while not self._cancelled:
            if open_calls < limit and (item := again.popleft() if again else next(fresh, None)):
                _, request, attempts = item
                call = getattr(attempts.route.stub, self._method).future(request, **attempts.options)
                call.add_done_callback(functools.partial(self._on_done, item))
                open_calls += 1
                continue
            if not open_calls or (finished := self._finished.get()) is _END:
                return
            ((number, request, attempts), call), open_calls = finished, open_calls - 1
            outcome = _outcome(attempts, call)
            # gRPC itself gives the same status to a message that is too large, but without the server's trailers.
            is_full = isinstance(outcome, OverloadedError) and bool(call.trailing_metadata())
            if is_full and time.monotonic() - progress_at < (self._timeout_s or _OVERLOADED_S):
                outcome, attempts = _RETRY_S, client._attempts(self._timeout_s)
            if isinstance(outcome, int | float):
                again.append((number, request, attempts))
                limit = max(open_calls, 1) if outcome else limit
                time.sleep(0 if open_calls else outcome)
                continue
            if not is_full:
                limit, progress_at = min(limit + 1, self._window), time.monotonic()
            self.results.put((number, outcome))

    def _on_done(self, item: _Item, call: Any) -> None:
        self._finished.put((item, call))


def _outcome(attempts: Attempts, call: Any) -> Any:
    """The response, the error, or the pause before another attempt."""
    try:
        try:
            return call.result()
        except grpc.RpcError as failure:
            return attempts.after(failure)
    except PhalanxError as error:
        return error
