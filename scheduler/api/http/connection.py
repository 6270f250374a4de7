"""The deadlines that uvicorn lacks: for a client that sends no headers, and one that reads nothing."""

import asyncio
import contextlib
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from phalanx.scheduler.config import ServerConfig


def patience_s(config: ServerConfig) -> float:
    """The time that a client has to send its headers, and to begin its body."""
    return min(30, config.send_timeout_s)


class Connection(H11Protocol):
    def __init__(self, server: uvicorn.Server, flags: ServerConfig) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.closed = asyncio.Event()
        self._send_timeout_s, self._patience_s = flags.send_timeout_s, patience_s(flags)
        self._unsent: asyncio.TimerHandle | None = None
        self._unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio does this only if the listener was made with IPPROTO_TCP. Without it, tokens wait for ACKs.
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Any byte that the kernel will not take pauses writing, and so has a deadline.
        # A TLS transport pauses when it reaches its limit, not when it passes it.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("sslcontext") else 0)
        self._watch_sender()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_sender()

    def pause_writing(self) -> None:
        super().pause_writing()
        # By this deadline the request has been cancelled, and the client has had time to read the error.
        self._unread = self.loop.call_later(self._send_timeout_s + self._patience_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread:
            self._unread.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        super().connection_lost(exc)
        for timer in filter(None, (self._unsent, self._unread)):
            timer.cancel()

    def _watch_sender(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._unsent = self._unsent or self.loop.call_later(self._patience_s, self.transport.close)
        elif self._unsent:
            self._unsent.cancel()
            self._unsent = None
