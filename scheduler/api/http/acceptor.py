"""Accepts the connections of an HTTP port, up to a limit.

asyncio's server accepts until descriptors run out, and tells nobody of a connection before its TLS handshake ends.
"""

import asyncio
import contextlib
import socket
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from starlette.types import Message, Receive, Scope

from phalanx.errors import OverloadedError, first_line
from phalanx.host.descriptors import silence_s
from phalanx.host.logs import log

Ends = tuple[tuple[str, int], tuple[str, int]]
"""The client's address and ours."""
Serve = Callable[[socket.socket], Coroutine[Any, Any, None]]
"""Returns once the connection is closed, and closes it if it is cancelled."""

_CLOSING = 16
"""Places for connections that are being closed, and still have their descriptors."""
_FOR_PROBES = 32
_HELD_PER_FREE = 7
"""A tenant may hold this many places for each that is free, so it always leaves some for the next tenant."""
_ACCEPTS_A_TURN = 4
"""Few, so that a connection has the turns to be read before those behind it push it out."""
_GRACE_S = 0.25


class _Spare(NamedTuple):
    serving: asyncio.Task[None]
    since: float


class Acceptor:
    """When the port is full, a new connection takes the place of the one that has gone longest without a request.

    Requests cannot fill it, so a health check always finds a place.
    """

    def __init__(self, listener: socket.socket, limit: int, serve: Serve) -> None:
        self._listener = listener
        self._limit = limit
        self._serve = serve
        self._open: set[asyncio.Task[None]] = set()
        self._spare: OrderedDict[Ends, _Spare] = OrderedDict()
        self._busy: dict[Ends, asyncio.Task[None]] = {}
        self._held: Counter[str] = Counter()
        """Busy connections, by tenant."""

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        with self._listener:
            while True:
                for _ in range(_ACCEPTS_A_TURN if self._is_crowded(2) else 100):
                    while len(self._open) >= self._limit or not self._make_room():  # noqa: ASYNC110
                        await asyncio.sleep(0.002)
                    try:
                        connection, client = await loop.sock_accept(self._listener)
                    except OSError as error:
                        log.warning("Cannot accept a connection", error=first_line(error))
                        await asyncio.sleep(0.1)
                    else:
                        self._admit(connection, (client[:2], connection.getsockname()[:2]))
                await asyncio.sleep(0)

    @contextlib.contextmanager
    def for_request(self, scope: Scope, receive: Receive, tenant: str) -> Iterator[Receive]:
        """Spares the connection from when its body has come, and not before: a slow sender is as good as idle."""
        ends = scope["client"], scope["server"]
        is_held = False

        async def receive_and_hold() -> Message:
            nonlocal is_held
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body") and ends in self._spare:
                free = self._limit - _CLOSING - _FOR_PROBES - len(self._busy)
                if free <= 0 or (tenant and self._held[tenant] >= _HELD_PER_FREE * free):
                    raise OverloadedError(
                        f"{len(self._busy):,} connections have a request open; try later, or raise the server's "
                        "`ulimit -n` and --max-queued-requests."
                    )
                self._busy[ends] = self._spare.pop(ends).serving
                self._held[tenant] += 1
                is_held = True
            return message

        try:
            yield receive_and_hold
        finally:
            self._held[tenant] -= is_held
            if serving := self._busy.pop(ends, None):
                self._spare[ends] = _Spare(serving, time.monotonic())

    def _is_crowded(self, factor: int = 1) -> bool:
        return factor * (len(self._spare) + len(self._busy)) >= self._limit - _CLOSING

    def _make_room(self) -> bool:
        if not self._is_crowded():
            return True
        ends, oldest = next(iter(self._spare.items()))
        if time.monotonic() - oldest.since < _GRACE_S:
            return False
        log.warning("Closing an idle HTTP connection to make room", limit=self._limit)
        self._spare.pop(ends).serving.cancel()
        return True

    def _admit(self, connection: socket.socket, ends: Ends) -> None:
        def forget(serving: asyncio.Task[None]) -> None:
            self._open.discard(serving)
            # A new connection can have the same ends before this one's close has been noticed.
            if self._busy.get(ends) is serving:
                del self._busy[ends]
            elif ends in self._spare and self._spare[ends].serving is serving:
                del self._spare[ends]

        self._open.add(serving := asyncio.create_task(self._serve(connection)))
        self._spare[ends] = _Spare(serving, time.monotonic() - silence_s(connection))
        serving.add_done_callback(forget)
