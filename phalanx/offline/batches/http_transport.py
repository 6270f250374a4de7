"""A batch's transport to a server's HTTP port."""

import asyncio
import json
import ssl
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from phalanx.errors import first_line
from phalanx.offline.batches.run_loop import PATIENCE_S, Retry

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
    """How long the server may refuse connections before it counts as gone."""
    ending: Callable[[], str] = str
    """Says how the server ended, if that is known."""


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


class HttpTransport:
    """An outcome is an HttpResult or a Failure. The event loop runs only inside `wait`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._runner = asyncio.Runner()
        self._session = self._runner.run(_open_session(target))
        self._attempts: dict[asyncio.Task[Any], int] = {}
        self._ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._breaks: Counter[int] = Counter()
        self._absent_since: float | None = None

    def start(self, number: int, request: HttpCall) -> None:
        attempt = self._runner.get_loop().create_task(self._attempt(number, request))
        attempt.add_done_callback(self._ended.put_nowait)
        self._attempts[attempt] = number

    def wait(self, timeout_s: float) -> tuple[int, Any] | None:
        try:
            if self._ended.empty():
                attempt = self._runner.run(asyncio.wait_for(self._ended.get(), timeout_s))
            else:
                attempt = self._ended.get_nowait()
        except TimeoutError:
            return None
        return self._attempts.pop(attempt), attempt.result()

    def close(self) -> None:
        for attempt in self._attempts:
            attempt.cancel()
        with self._runner:
            self._runner.run(self._session.close())

    async def _attempt(self, number: int, call: HttpCall) -> HttpResult | Failure | Retry:
        url = self._target.url
        try:
            async with self._session.request(
                call.method, url + call.path, json=call.body, allow_redirects=False
            ) as response:
                data = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return self._after_absence(error)
        except TimeoutError:
            return Failure("timeout", f"No answer came within {self._target.timeout_s:g} s (--timeout).")
        except (aiohttp.ClientError, OSError) as error:
            self._breaks[number] += 1
            is_last = self._breaks[number] == _BROKEN_TRIES
            return Failure(BROKEN, f"{url} gave no answer: {first_line(error)}") if is_last else Retry()
        self._absent_since = None
        try:
            body = json.loads(data)
        except ValueError:
            body = data.decode(errors="replace")
        result = HttpResult(response.status, response.headers.get("X-Request-Id", ""), body)
        if result.status in (429, 503) and (refusal := result.failure()):
            patience_s = self._target.timeout_s or PATIENCE_S
            message = f"The server has taken no request for {patience_s:g} s (--timeout): {refusal.message}"
            return Retry(patience_s, Failure(GONE, message), is_full=result.status == 429)
        return result

    def _after_absence(self, error: Exception) -> Retry:
        self._absent_since = self._absent_since or time.monotonic()
        if not (ending := self._target.ending()) and time.monotonic() - self._absent_since < self._target.absence_s:
            return Retry()
        absent = f"No server answers at {self._target.url}: {first_line(getattr(error, 'os_error', error))}."
        return Retry(patience_s=0, failure=Failure(GONE, f"The server {ending}" if ending else absent))


async def _open_session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=target.tls or True),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else None,
        timeout=aiohttp.ClientTimeout(total=target.timeout_s, sock_connect=_CONNECT_S),
    )
