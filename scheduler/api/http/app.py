"""Routes a request, once it has shown its key."""

import contextlib

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from phalanx.errors import PhalanxError, UnauthenticatedError, UnavailableError
from phalanx.net.api_keys import check_key
from phalanx.scheduler.api.http.acceptor import Acceptor
from phalanx.scheduler.api.http.errors import error_response
from phalanx.scheduler.api.http.openapi import docs_routes
from phalanx.scheduler.api.http.probes import health_routes, load_routes, status_routes
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.api.http.routes import api_routes
from phalanx.scheduler.api.start import Start
from phalanx.scheduler.frontend.frontend import Frontend

_OPEN_PATHS = ("/", "/health", "/live", "/ping", "/docs", "/openapi.json")


class App:
    def __init__(self, frontend: Frontend, start: Start, acceptor: Acceptor, only_health: bool) -> None:
        self._api_keys = () if only_health else frontend.config.api_key
        self._start = start
        self._acceptor = acceptor
        self._only_health = only_health
        probes = health_routes(frontend) + ([] if only_health else status_routes(frontend))
        probes += load_routes(frontend) if frontend.config.health_port_metrics or not only_health else []
        api = [] if only_health else api_routes(frontend)
        self._probe_paths = {route.path for route in probes}
        handlers = dict.fromkeys((PhalanxError, HTTPException, ClientDisconnect, Exception), _on_error)
        self._router = Starlette(routes=[*probes, *api, *docs_routes(api)], exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/") or "/"
        if self._only_health and path not in self._probe_paths:
            return await Response(status_code=404)(scope, receive, send)
        try:
            if path not in _OPEN_PATHS:
                self._check_key(Headers(scope=scope))
        except UnauthenticatedError as error:
            return await error_response(error, path)(scope, receive, send)
        if path in self._probe_paths:
            # A balancer's check may not follow the redirect that a trailing slash would get.
            return await self._router({**scope, "path": path}, receive, send)
        try:
            if path not in _OPEN_PATHS:
                await self._start.wait()
        except UnavailableError as error:
            record_of(scope).fail(error)
            return await error_response(error, path)(scope, receive, send)
        with self._acceptor.for_request(scope, receive) as receive:
            await self._router(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        """Anthropic's clients send theirs in a header of its own, and some send both."""
        with contextlib.suppress(UnauthenticatedError):
            return check_key(f"Bearer {headers.get('x-api-key', '')}", self._api_keys)
        check_key(headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}", self._api_keys)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error.detail = f"{error.detail}: {request.method} {request.scope['path']}. /docs lists the routes."
        record_of(request.scope).end("invalid")
    elif isinstance(error, ClientDisconnect):
        record_of(request.scope).end("cancelled")
    else:
        record_of(request.scope).fail(error)
    return error_response(error, request.scope["path"])
