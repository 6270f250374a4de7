"""A batch's transport to a server's gRPC port."""

import queue
from collections.abc import Callable
from typing import Any

import grpc

from phalanx.client import Client
from phalanx.client.attempts import Attempts
from phalanx.errors import OverloadedError, PhalanxError
from phalanx.offline.batches.run_loop import PATIENCE_S, Retry


class GrpcTransport:
    """An outcome is a response or a PhalanxError. The channel ends with the batch, so a later fork inherits none."""

    def __init__(self, connect: Callable[[], Client], method: str, timeout_s: float | None = None) -> None:
        self._client, self._method, self._timeout_s = connect(), method, timeout_s
        self._failing_over: dict[int, Attempts] = {}
        self._ended: queue.SimpleQueue[tuple[int, Attempts, Any]] = queue.SimpleQueue()

    def start(self, number: int, request: Any) -> None:
        attempts = self._failing_over.pop(number, None) or self._client._attempts(self._timeout_s)
        call = getattr(attempts.route.stub, self._method).future(request, **attempts.options)
        call.add_done_callback(lambda call: self._ended.put((number, attempts, call)))

    def wait(self, timeout_s: float) -> tuple[int, Any] | None:
        try:
            number, attempts, call = self._ended.get(timeout=timeout_s)
            return number, call.result()
        except queue.Empty:
            return None
        except grpc.RpcError as failure:
            return number, self._after(number, attempts, failure)

    def close(self) -> None:
        self._client.close()

    def _after(self, number: int, attempts: Attempts, failure: Any) -> Retry | PhalanxError:
        try:
            pause_s = attempts.after(failure)
        except PhalanxError as error:
            # gRPC itself gives the same status to a message that is too large, but without the server's trailers.
            is_full = isinstance(error, OverloadedError) and failure.trailing_metadata()
            return Retry(self._timeout_s or PATIENCE_S, error, is_full=True) if is_full else error
        self._failing_over[number] = attempts
        return Retry(at_once=not pause_s)
