"""The server, and what it answers from launch: readiness, liveness, metrics, status and its page."""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from phalanx.access import check_key
from phalanx.errors import UnauthenticatedError
from phalanx.scheduler.frontend import Frontend
from phalanx.scheduler.http.connection import connection_class
from phalanx.scheduler.http.errors import error_response
from phalanx.scheduler.http.records import recorded
from phalanx.scheduler.http.scrape import Scrape
from phalanx.scheduler.page.document import page_response

_OPEN_PATHS = ("", "/health", "/live", "/docs", "/openapi.json")
_KEEP_ALIVE_S = 75
"""Longer than balancers and clients keep an idle connection, so that we never close one that they are about to use."""


class HttpServer(uvicorn.Server):
    def __init__(self, frontend: Frontend, only_health: bool) -> None:
        config = uvicorn.Config(
            recorded(_Gate(frontend, only_health), frontend.records),
            http=connection_class(frontend.config),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()
        if (tls := frontend.config.tls) and not only_health:
            config.ssl = tls.context(is_server=True)
        super().__init__(config)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = self.force_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """Wakes once a second, for the Date header. uvicorn's own wakes ten times."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stopping.wait()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the lifecycle's: this port must answer throughout a drain."""
        yield


class _Gate:
    """Checks the key and answers probes. The rest goes to the API, which is built on first use to spare a start."""

    def __init__(self, frontend: Frontend, only_health: bool) -> None:
        self._frontend = frontend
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
        app = self._probe(scope["method"], path) or self._api or await self._built_api()
        await app(scope, receive, send)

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
