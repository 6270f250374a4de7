"""The routes that always answer: readiness, liveness, metrics, status and its page."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.page.document import page_response
from phalanx.scheduler.api.http.records import record_of


def health_routes(frontends: Frontends) -> list[Route]:
    async def health(_: Request) -> Response:
        return JSONResponse({"ready": frontends.ready}, 200 if frontends.ready else 503)

    async def live(_: Request) -> Response:
        return JSONResponse({"live": True})

    return [Route("/health", health), Route("/live", live), Route("/ping", health, methods=["GET", "POST"])]


def load_routes(frontends: Frontends, keys: ApiKeys) -> list[Route]:
    """What routers poll."""

    async def load(_: Request) -> Response:
        return JSONResponse({"server_load": frontends.open_calls})

    async def metrics(request: Request) -> Response:
        usage = frontends.call_log.usage.seen_by(record_of(request.scope).tenant, keys.names)
        return Response(await frontends.metrics(usage), media_type="text/plain; version=0.0.4")

    return [Route("/load", load), Route("/metrics", metrics)]


def status_routes(frontends: Frontends) -> list[Route]:
    async def status(_: Request) -> Response:
        return JSONResponse(frontends.status(), headers={"cache-control": "no-store"})

    async def page(_: Request) -> Response:
        return page_response(bool(frontends.flags.api_key), frontends.role)

    return [Route("/status", status), Route("/", page)]
