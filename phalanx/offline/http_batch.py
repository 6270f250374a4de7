"""Makes many calls to a server's HTTP port, with a bounded number open, and waits while it is full or recovering."""

import asyncio
import contextlib
import json
import queue
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from phalanx.errors import first_line

_PATIENCE_S = 600
"""Twice a server's default --recovery-timeout."""
_RETRY_S = 0.05
_TURNS_PER_ANSWER = 1.25
"""More than one, so that the open calls grow back to what the server takes."""
_CONNECT_S = 30
_BROKEN_TRIES = 3
GONE, BROKEN = "server_unavailable", "connection_error"


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    timeout_s: float | None = None
    absence_s: float = 0
    """How long it may refuse connections before it counts as gone."""
    ending: Callable[[], str] = str
    """Says how it ended, if that is known."""


@dataclass(frozen=True)
class HttpCall:
    method: str
    path: str
    body: Any = None


@dataclass(frozen=True)
class Failure:
    code: str
    message: str


@dataclass(frozen=True)
class HttpResult:
    status: int
    request_id: str
    body: Any

    def failure(self) -> Failure | None:
        match self.body:
            case dict() if self.status == 200:
                return None
            case {"error": {"message": str(message)} as error}:
                return Failure(str(error.get("type") or "server_error"), message)
        return Failure("server_error", f"The server answered with {self.status} and {self.body!r:.200}.")


def send_all(
    target: Target, calls: Iterable[tuple[int, HttpCall]], window: int
) -> Generator[tuple[int, HttpResult | Failure]]:
    """Yields each call's number with its outcome, as they finish. Closing it cancels the rest.

    A thread makes the calls, so that neither an interrupt nor a slow reader of the results lands in the event loop.
    """
    sender = _Sender(target, iter(calls))
    thread = threading.Thread(target=lambda: asyncio.run(sender.run(window)), name="phalanx-batch", daemon=True)
    try:
        thread.start()
        while True:
            # A signal that another thread takes does not end a wait.
            with contextlib.suppress(queue.Empty):
                if (result := sender.results.get(timeout=0.1)) is None:
                    return
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        sender.is_cancelled = True
        if thread.is_alive():
            thread.join(10)


class _Sender:
    def __init__(self, target: Target, calls: Iterator[tuple[int, HttpCall]]) -> None:
        self.results: queue.SimpleQueue[tuple[int, HttpResult | Failure] | Exception | None] = queue.SimpleQueue()
        self.is_cancelled = False
        self._target, self._calls = target, calls
        self._turn, self._has_room = asyncio.Lock(), asyncio.Event()
        self._open, self._turns = 0, 0.0
        self._answered_at = time.monotonic()
        self._absent_since: float | None = None
        self._gone: Failure | None = None

    async def run(self, window: int) -> None:
        key = self._target.api_key
        try:
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._target.tls or True),
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=aiohttp.ClientTimeout(total=self._target.timeout_s, sock_connect=_CONNECT_S),
            ) as session:
                workers = asyncio.gather(*(self._work(session) for _ in range(window)))
                while not workers.done() and not self.is_cancelled:
                    await asyncio.wait([workers], timeout=0.1)
                workers.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await workers
        except Exception as error:
            self.results.put(error)
        self.results.put(None)

    async def _work(self, session: aiohttp.ClientSession) -> None:
        for number, call in self._calls:
            self.results.put((number, await self._settle(session, call)))

    async def _settle(self, session: aiohttp.ClientSession, call: HttpCall) -> HttpResult | Failure:
        breaks, must_wait = 0, self._turn.locked()
        while True:
            if must_wait:
                await self._wait_for_turn()
            if self._gone:
                return self._gone
            must_wait = True
            try:
                reply = await self._send(session, call)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                self._on_absence(error)
            except TimeoutError:
                return Failure("timeout", f"No answer came within {self._target.timeout_s:g} s (--timeout).")
            except (aiohttp.ClientError, OSError) as error:
                if (breaks := breaks + 1) == _BROKEN_TRIES:
                    return Failure(BROKEN, f"{self._target.url} gave no answer: {first_line(error)}")
            else:
                self._absent_since = None
                if reply.status not in (429, 503):
                    self._answered_at = time.monotonic()
                    self._turns = self._turns + _TURNS_PER_ANSWER if self._turn.locked() else 0
                    self._has_room.set()
                    return reply
                self._on_refusal(reply)

    async def _wait_for_turn(self) -> None:
        """While any call is turned away, the next waits for an answer or a pause, to spare a full server."""
        async with self._turn:
            if not self._gone and self._turns < 1:
                self._has_room.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_room.wait(), _RETRY_S)
            self._turns = max(self._turns - 1, 0)

    def _on_absence(self, error: Exception) -> None:
        self._absent_since = self._absent_since or time.monotonic()
        if (ending := self._target.ending()) or time.monotonic() - self._absent_since >= self._target.absence_s:
            absent = f"No server answers at {self._target.url}: {first_line(getattr(error, 'os_error', error))}."
            self._gone = self._gone or Failure(GONE, f"The server {ending}" if ending else absent)

    def _on_refusal(self, reply: HttpResult) -> None:
        patience_s = self._target.timeout_s or _PATIENCE_S
        # The queue may be full of our own calls, however long they take.
        is_ours = reply.status == 429 and self._open
        if not is_ours and time.monotonic() - self._answered_at > patience_s and (failure := reply.failure()):
            message = f"The server has taken no request for {patience_s:g} s (--timeout): {failure.message}"
            self._gone = self._gone or Failure(GONE, message)

    async def _send(self, session: aiohttp.ClientSession, call: HttpCall) -> HttpResult:
        self._open += 1
        try:
            url = self._target.url + call.path
            async with session.request(call.method, url, json=call.body, allow_redirects=False) as response:
                data = await response.read()
        finally:
            self._open -= 1
        try:
            body = json.loads(data)
        except ValueError:
            body = data.decode(errors="replace")
        return HttpResult(response.status, response.headers.get("X-Request-Id", ""), body)
