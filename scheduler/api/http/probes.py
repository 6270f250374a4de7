"""The routes that always answer: readiness, liveness, metrics, status and its page."""

import asyncio
import importlib

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.http.page.document import page_response
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.frontend.frontend import Frontend


def health_routes(frontend: Frontend) -> list[Route]:
    async def health(_: Request) -> Response:
        return JSONResponse({"ready": frontend.ready}, 200 if frontend.ready else 503)

    async def live(_: Request) -> Response:
        return JSONResponse({"live": True})

    return [Route("/health", health), Route("/live", live), Route("/ping", health, methods=["GET", "POST"])]


def load_routes(frontend: Frontend, keys: ApiKeys) -> list[Route]:
    """What routers poll."""

    async def load(_: Request) -> Response:
        return JSONResponse({"server_load": frontend.open_calls})

    async def metrics(request: Request) -> Response:
        # In a thread, since the first import would hold up a step.
        module = await asyncio.to_thread(importlib.import_module, "phalanx.scheduler.telemetry.metrics")
        usage = frontend.call_log.usage.seen_by(record_of(request.scope).tenant, keys.names)
        return Response(
            frontend.metrics() + module.render_usage(frontend.config, usage), media_type="text/plain; version=0.0.4"
        )

    return [Route("/load", load), Route("/metrics", metrics)]


def status_routes(frontend: Frontend) -> list[Route]:
    async def status(_: Request) -> Response:
        return JSONResponse(frontend.status(), headers={"cache-control": "no-store"})

    async def page(_: Request) -> Response:
        return page_response(needs_key=bool(frontend.config.server.api_key))

    return [Route("/status", status), Route("/", page)]
