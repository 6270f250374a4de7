"""A rank's threads for the KV store. No other thread ever waits for the store."""

import queue
import threading
import time
from collections.abc import Callable

import redis

from phalanx.host.logs import log
from phalanx.net.store_connection import SILENCE_S, OversizedReplyError, StoreConnection, explain
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.kv_store.mover import Mover
from phalanx.shard.mirror.kv_store.ticket import JobOverError, Ticket
from phalanx.shard.mirror.kv_store.values import RankPages

_LATE = "it did not answer in time"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
"""Between tries to reach a store that is down."""

_Lane = queue.SimpleQueue[Ticket | None]


class StoreClient:
    """Lasts one epoch. Looks, fetches and writes each have a thread and a connection, so none waits behind another."""

    def __init__(
        self, access: pb.StoreAccess, epoch: pb.Epoch, pages: RankPages, send: Callable[[pb.StepResponse], None]
    ) -> None:
        self._access, self._epoch, self._pages, self._send = access, epoch, pages, send
        self._changed = threading.Condition()
        self._unanswered: set[Ticket] = set()
        self._closed = threading.Event()
        self._outage = ""
        """Why the store is down. Meanwhile every job fails at once, and one thread tries to reach the store."""
        self._logged: set[str] = set()
        self._lanes = {
            kind: _Lane() for kind in (pb.StoreJob.KIND_LOOK, pb.StoreJob.KIND_FETCH, pb.StoreJob.KIND_WRITE)
        }
        threading.Thread(target=self._keep_deadlines, name="store-deadlines", daemon=True).start()
        for lane in self._lanes.values():
            threading.Thread(target=self._work, args=(lane,), name="store", daemon=True).start()

    def take(self, epoch: pb.Epoch, job: pb.StoreJob) -> None:
        ticket = Ticket(job)
        with self._changed:
            if epoch != self._epoch or self._closed.is_set():
                return
            self._unanswered.add(ticket)
            self._changed.notify()
            outage = self._outage
        if outage:
            self._answer(ticket, outage)
        else:
            self._lanes.get(job.kind, self._lanes[pb.StoreJob.KIND_WRITE]).put(ticket)

    def close(self) -> None:
        """Returns once no thread will touch the mirror again. A thread that waits for the store ends later."""
        with self._changed:
            self._closed.set()
            self._changed.notify()
            tickets = list(self._unanswered)
        for ticket in tickets:
            ticket.end("")
        for lane in self._lanes.values():
            lane.put(None)

    def _answer(self, ticket: Ticket, error: str) -> None:
        result = ticket.end(error)
        with self._changed:
            self._unanswered.discard(ticket)
        if result:
            self._send(pb.StepResponse(epoch=self._epoch, store_result=result))

    def _keep_deadlines(self) -> None:
        while True:
            with self._changed:
                if self._closed.is_set():
                    return
                first = min(self._unanswered, key=lambda ticket: ticket.deadline, default=None)
                if not (first and first.is_over):
                    self._changed.wait(first.deadline - time.monotonic() if first else None)
                    continue
            self._answer(first, _LATE)

    def _work(self, lane: _Lane) -> None:
        ticket: Ticket | None = None

        def check() -> None:
            # A reply that is only a little late is still read, which saves the connection.
            if self._closed.is_set() or (ticket and time.monotonic() > ticket.deadline + SILENCE_S):
                raise JobOverError

        connection = StoreConnection(self._access.url, check)
        mover = Mover(connection, self._access.key, self._pages)
        while ticket := lane.get():
            if ticket.is_over:
                continue
            try:
                _run(mover, connection, ticket)
                self._answer(ticket, "")
            except JobOverError:
                connection.close()
                self._answer(ticket, _LATE)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                ticket = None
                self._sit_out(connection, explain(error))
            except Exception as error:
                connection.close()
                self._complain(error)
                self._answer(ticket, explain(error))
        connection.close()

    def _sit_out(self, connection: StoreConnection, reason: str) -> None:
        """Fails every job. The first thread to find the store down then waits until it is back."""
        with self._changed:
            is_first, self._outage = not self._outage, self._outage or reason
            tickets = list(self._unanswered)
        if is_first and not self._closed.is_set():
            log.warning(f"The KV store is down ({reason}); serving goes on without it")
        for ticket in tickets:
            self._answer(ticket, reason)
        pause_s = _FIRST_PAUSE_S
        while is_first and not self._closed.wait(pause_s):
            if _answers(connection):
                log.info("The KV store is back")
                self._outage = ""
                return
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _complain(self, error: Exception) -> None:
        if (reason := explain(error)) not in self._logged:
            self._logged.add(reason)
            is_foreseen = isinstance(error, redis.RedisError | OversizedReplyError | OSError)
            log.warning(f"A job for the KV store failed ({reason})", exc_info=None if is_foreseen else error)


def _run(mover: Mover, connection: StoreConnection, ticket: Ticket) -> None:
    was_open = connection.is_open
    try:
        mover.run(ticket)
    except redis.ConnectionError:
        # The store may have restarted, or closed an idle connection.
        if not was_open or ticket.is_over:
            raise
        mover.run(ticket)


def _answers(connection: StoreConnection) -> bool:
    try:
        connection.run([(b"PING",)])
    except Exception as error:
        return isinstance(error, redis.ResponseError)
    return True
