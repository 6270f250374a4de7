"""The HTTP port: readiness, liveness and status."""

import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from phalanx.scheduler.frontend import Frontend


class HttpServer(uvicorn.Server):
    def __init__(self, frontend: Frontend) -> None:
        async def health(_: Request) -> JSONResponse:
            return JSONResponse({"ready": frontend.ready}, 200 if frontend.ready else 503)

        async def live(_: Request) -> JSONResponse:
            return JSONResponse({"live": True})

        async def status(_: Request) -> JSONResponse:
            return JSONResponse(frontend.status())

        app = Starlette(routes=[Route("/health", health), Route("/live", live), Route("/status", status)])
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the lifecycle's: this port must answer throughout a drain."""
        yield
