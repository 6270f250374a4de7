"""Routes a request, once it has shown its key."""

import contextlib

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from phalanx.errors import ForbiddenError, PhalanxError, UnauthenticatedError, UnavailableError
from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.access import Access
from phalanx.scheduler.api.admin import CheckedAdmin
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.acceptor import Acceptor
from phalanx.scheduler.api.http.admin.routes import ADMIN_PATHS, admin_routes
from phalanx.scheduler.api.http.bodies import Bodies
from phalanx.scheduler.api.http.errors import error_response
from phalanx.scheduler.api.http.openapi import docs_routes
from phalanx.scheduler.api.http.pooling.routes import pooling_routes
from phalanx.scheduler.api.http.probes import health_routes, load_routes, status_routes
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.api.http.routes import api_routes
from phalanx.scheduler.api.start import Start

_HEALTH_PATHS = ("/health", "/live", "/ping")
_OPEN_PATHS = (*_HEALTH_PATHS, "/", "/docs", "/openapi.json")


class App:
    def __init__(
        self, frontends: Frontends, start: Start, access: Access, acceptor: Acceptor, only_health: bool
    ) -> None:
        self._keys = ApiKeys() if only_health else access.keys
        self._admin_key = None if only_health else access.admin_key
        self._pages = access.pages
        self._start = start
        self._acceptor = acceptor
        self._only_health = only_health
        probes = health_routes(frontends) + ([] if only_health else status_routes(frontends))
        if frontends.flags.health_port_metrics or not only_health:
            probes += load_routes(frontends, access.keys)
        bodies = Bodies(frontends)
        api = [] if only_health else [*api_routes(frontends, bodies), *pooling_routes(frontends, bodies)]
        admin = admin_routes(CheckedAdmin(frontends.admin), bodies) if self._admin_key else []
        self._probe_paths = {route.path for route in probes}
        handlers = dict.fromkeys((PhalanxError, HTTPException, ClientDisconnect, Exception), _on_error)
        self._router = Starlette(routes=[*probes, *api, *docs_routes(api + admin)], exception_handlers=handlers)
        # A router of their own, so that no spelling of a path can reach these routes past the check of their key.
        self._admin_router = Starlette(routes=admin, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/") or "/"
        if self._only_health and path not in self._probe_paths:
            return await Response(status_code=404)(scope, receive, send)
        headers, admin_key = Headers(scope=scope), self._admin_key if path in ADMIN_PATHS else None
        try:
            if admin_key:
                # It does not wait for the start: a gateway in front of a sleeping fleet has not started.
                admin_key.check(headers.get("authorization"))
            else:
                # A probe may use any name for the server, and its answer holds no data.
                if not self._keys.are_required and path not in _HEALTH_PATHS:
                    self._pages.check(headers.get("origin"), headers.get("host"))
                if path not in _OPEN_PATHS:
                    record_of(scope).tenant = self._tenant_of(headers)
                    if path not in self._probe_paths:
                        await self._start.wait()
        except (ForbiddenError, UnauthenticatedError, UnavailableError) as error:
            record_of(scope).fail(error)
            return await error_response(error, path)(scope, receive, send)
        if path in self._probe_paths:
            # A balancer's check may not follow the redirect that a trailing slash would get.
            return await self._router({**scope, "path": path}, receive, send)
        # With one key there is nobody to keep places for.
        tenant = record_of(scope).tenant if self._keys.count > 1 else ""
        with self._acceptor.for_request(scope, receive, tenant) as receive:
            await (self._admin_router if admin_key else self._router)(scope, receive, send)

    def _tenant_of(self, headers: Headers) -> str:
        """Anthropic's clients send theirs in a header of its own, and some send both."""
        with contextlib.suppress(UnauthenticatedError):
            return self._keys.tenant_of(f"Bearer {headers.get('x-api-key', '')}")
        return self._keys.tenant_of(headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        is_off = error.status_code == 404 and request.scope["path"] in ADMIN_PATHS
        advice = "That route exists only with --admin-key" if is_off else "/docs lists the routes"
        error.detail = f"{error.detail}: {request.method} {request.scope['path']}. {advice}."
        record_of(request.scope).end("invalid")
    elif isinstance(error, ClientDisconnect):
        record_of(request.scope).end("cancelled")
    else:
        record_of(request.scope).fail(error)
    return error_response(error, request.scope["path"])
