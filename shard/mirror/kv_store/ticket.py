"""One job for the KV store, and this rank's right to the job's pages."""

import contextlib
import threading
import time
from collections.abc import Iterator

from phalanx.protos import shard_pb2 as pb


class JobOverError(Exception):
    pass


class Ticket:
    """The scheduler may reuse a job's pages once it has the answer. So they are touched only inside `pages`."""

    def __init__(self, job: pb.StoreJob) -> None:
        self.job = job
        self.deadline = time.monotonic() + job.timeout_s
        self.done = bytearray(len(job.entries))
        self.rejected = self.moved_bytes = 0
        self._is_ended = False
        self._gate = threading.Lock()

    @property
    def is_over(self) -> bool:
        return self._is_ended or time.monotonic() > self.deadline

    @contextlib.contextmanager
    def pages(self) -> Iterator[None]:
        """Encloses a read or a write of the mirror. It must never enclose a wait for the store."""
        with self._gate:
            if self.is_over:
                raise JobOverError
            yield
            # A worker that was frozen in between may have read another block's page.
            if self.is_over:
                raise JobOverError

    def end(self, error: str) -> pb.StoreResult | None:
        """Returns once the pages will not be touched again. Only the first call gets the answer."""
        with self._gate:
            if self._is_ended:
                return None
            self._is_ended = True
        result = pb.StoreResult(number=self.job.number, done=bytes(self.done), error=error)
        result.rejected, result.moved_bytes = self.rejected, self.moved_bytes
        return result
