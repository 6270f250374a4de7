"""The server, and what it answers from launch: readiness, liveness, metrics, status and its page."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from phalanx.access import check_key
from phalanx.errors import UnauthenticatedError, UnavailableError
from phalanx.scheduler.frontend import Frontend
from phalanx.scheduler.http.connection import connection_class, patience_s
from phalanx.scheduler.http.door import Door
from phalanx.scheduler.http.errors import error_response
from phalanx.scheduler.http.records import record_of, recorded
from phalanx.scheduler.http.scrape import Scrape
from phalanx.scheduler.page.document import page_response
from phalanx.scheduler.start import Start

_OPEN_PATHS = ("", "/health", "/live", "/docs", "/openapi.json")
_KEEP_ALIVE_S = 75
"""Longer than balancers and clients keep an idle connection, so that we never close one that they are about to use."""


class HttpServer(uvicorn.Server):
    """Run it with `serve([])`: its door does the accepting."""

    def __init__(
        self, frontend: Frontend, start: Start, listener: socket.socket, max_connections: int, only_health: bool
    ) -> None:
        self._door = Door(listener, max_connections, self._serve_connection)
        self._connection_class = connection_class(frontend.config)
        tls = None if only_health else frontend.config.tls
        self._tls = tls.context(is_server=True) if tls else None
        self._handshake_s = patience_s(frontend.config) if tls else None
        config = uvicorn.Config(
            recorded(_Gate(frontend, start, self._door, only_health), frontend.records),
            http=self._connection_class,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()
        super().__init__(config)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = self.force_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """Wakes once a second, for the Date header. uvicorn's own wakes ten times."""
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._door.run())
            while not await self.on_tick(0):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._stopping.wait()
            accepting.cancel()

    async def _serve_connection(self, accepted: socket.socket) -> None:
        connection = self._connection_class(config=self.config, server_state=self.server_state, app_state={})
        # A handshake that fails is the client's affair.
        with contextlib.suppress(OSError):
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, ssl=self._tls, ssl_handshake_timeout=self._handshake_s
            )
            try:
                await connection.closed.wait()
            except asyncio.CancelledError:
                transport.abort()
                raise

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the lifecycle's: this port must answer throughout a drain."""
        yield


class _Gate:
    """Checks the key and answers probes. The rest goes to the API, which is built on first use to spare a start."""

    def __init__(self, frontend: Frontend, start: Start, door: Door, only_health: bool) -> None:
        self._frontend = frontend
        self._start = start
        self._door = door
        self._only_health = only_health
        self._api: ASGIApp | None = None
        self._building = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"].rstrip("/")
        if self._only_health and path not in ("/health", "/live"):
            return await Response(status_code=404)(scope, receive, send)
        try:
            if path not in _OPEN_PATHS:
                check_key(headers.get("authorization"), self._frontend.config.api_key)
        except UnauthenticatedError as error:
            return await error_response(error)(scope, receive, send)
        if probe := self._probe(scope["method"], path):
            return await probe(scope, receive, send)
        api = self._api or await self._built_api()
        try:
            if path not in _OPEN_PATHS:
                await self._start.wait()
        except UnavailableError as error:
            record_of(scope).fail(error)
            return await error_response(error)(scope, receive, send)
        with self._door.for_request(scope, receive) as receive:
            await api(scope, receive, send)

    def _probe(self, method: str, path: str) -> ASGIApp | None:
        match method, path:
            case "GET" | "HEAD", "/health":
                return JSONResponse({"ready": self._frontend.ready}, 200 if self._frontend.ready else 503)
            case "GET" | "HEAD", "/live":
                return JSONResponse({"live": True})
            case "GET" | "HEAD", "/status":
                return JSONResponse(self._frontend.status(), headers={"cache-control": "no-store"})
            case "GET" | "HEAD", "/metrics":
                return Scrape(self._frontend)
            case "GET" | "HEAD", "":
                return page_response(needs_key=bool(self._frontend.config.api_key))
            case _, "" | "/health" | "/live" | "/status" | "/metrics":
                return Response(status_code=405, headers={"allow": "GET, HEAD"})
        return None

    async def _built_api(self) -> ASGIApp:
        def build() -> ASGIApp:
            from phalanx.scheduler.http.api import build_api

            return build_api(self._frontend)

        async with self._building:
            self._api = self._api or await asyncio.to_thread(build)
        return self._api
