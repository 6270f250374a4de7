"""An HTTP port."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from phalanx.scheduler.api.access import Access
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.acceptor import Acceptor
from phalanx.scheduler.api.http.app import App
from phalanx.scheduler.api.http.connection import Connection, patience_s
from phalanx.scheduler.api.http.records import recorded
from phalanx.scheduler.api.start import Start
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.telemetry.call_log import ID_HEADER

_KEEP_ALIVE_S = 75
"""Longer than balancers and clients keep an idle connection, so that we never close one that they are about to use."""


class HttpServer(uvicorn.Server):
    """Run with `serve([])`: uvicorn gets no sockets, because `Acceptor` accepts the connections."""

    def __init__(
        self,
        frontends: Frontends,
        start: Start,
        access: Access,
        listener: socket.socket,
        max_connections: int,
        only_health: bool,
    ) -> None:
        self._acceptor = Acceptor(listener, max_connections, self._serve_connection)
        self._flags = frontends.flags
        self._certificates = None if only_health else access.certificates
        self._handshake_s = patience_s(self._flags) if self._certificates else None
        app = recorded(App(frontends, start, access, self._acceptor, only_health), frontends.call_log)
        config = uvicorn.Config(
            app if only_health else _with_cors(app, self._flags),
            http="h11",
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
            accepting = tasks.create_task(self._acceptor.run())
            while not await self.on_tick(0):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._stopping.wait()
            accepting.cancel()

    async def _serve_connection(self, accepted: socket.socket) -> None:
        connection = Connection(self, self._flags)
        tls = self._certificates.context if self._certificates else None
        # A handshake that fails is the client's affair.
        with contextlib.suppress(OSError):
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, ssl=tls, ssl_handshake_timeout=self._handshake_s
            )
            try:
                await connection.closed.wait()
            except asyncio.CancelledError:
                transport.abort()
                raise

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the lifecycle, because this port must keep answering during a drain."""
        yield


def _with_cors(app: ASGIApp, config: ServerConfig) -> ASGIApp:
    """CORS must wrap the key check, because a browser's preflight request has no key."""
    if not config.allowed_origins:
        return app
    methods, headers = config.allowed_methods or ["*"], config.allowed_headers or ["*"]
    return CORSMiddleware(
        app, config.allowed_origins, methods, headers, config.allow_credentials, expose_headers=[ID_HEADER]
    )
