"""GET /metrics."""

import asyncio
import importlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from phalanx.scheduler.frontend import Frontend


class Scrape(Response):
    def __init__(self, frontend: Frontend) -> None:
        super().__init__()
        self._frontend = frontend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # In a thread, since the first import would hold up a step.
        await asyncio.to_thread(importlib.import_module, "phalanx.scheduler.metrics")
        await Response(self._frontend.metrics(), media_type="text/plain; version=0.0.4")(scope, receive, send)
