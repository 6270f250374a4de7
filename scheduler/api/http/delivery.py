"""Runs a call for as long as its client stays, and sends what it generates."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from time import monotonic
from typing import Any, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.encoding import encode_large
from phalanx.scheduler.api.http.params import CONSTRAINT_PARAM
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.frontend.call_stream import CallStream
from phalanx.scheduler.frontend.frontend import Call, Frontend
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.frontend.variant import ModelVariant

_CHEAP = 2_000
_PIECE_BYTES = 256 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_COMMENT = ": keep-alive\n\n"


class Reply(Protocol):
    """An API's way to write a call's deltas."""

    is_stream: bool

    def cost(self, delta: Delta) -> int:
        """The work of writing the delta, in the units of `Frontend.off_loop`. It is asked once for each."""

    def whole(self, deltas: Sequence[Delta]) -> str: ...

    def events(self, delta: Delta, to_json: Callable[[Any], str] = ...) -> str: ...

    def last_event(self) -> str: ...

    def error_event(self, error: Exception) -> str:
        """It ends the stream, in place of the last."""


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Interrupts its block with ClientDisconnect. The body must have been read."""
    interruption = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interruption.reschedule(0)

    try:
        async with interruption:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not interruption.expired():
            raise
        raise ClientDisconnect from None


class Addressed(Protocol):
    """The fields of a body that say which call it is, and what it is for."""

    model: str | None
    weights_id: str | None
    request_id: str | None


async def choose_to_run(frontends: Frontends, request: Request, body: Addressed) -> tuple[Frontend, ModelVariant]:
    """Names the call, waits for its model if need be, and holds the weights."""
    if not (record := record_of(request.scope)).has_header_id:
        record.rename(body.request_id)
    if not (frontend := frontends.choose_if_ready(body.model, body.weights_id)):
        async with while_connected(request.receive):
            frontend = await frontends.choose_when_ready(body.model, body.weights_id)
    return frontend, frontend.hold(body.model, body.weights_id)


class Delivery(Response):
    """Queues the call before it sends a header, so that a refusal is a status."""

    def __init__(self, frontend: Frontend, call: Call, reply: Reply) -> None:
        super().__init__()
        self._frontend = frontend
        self._call = call
        self._reply = reply
        self._has_begun = self._is_sent = False
        self._silent_since = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with while_connected(receive), self._frontend.generate(self._call) as stream:
                # In a task of its own, or every delta would resume each of the framework's twenty layers.
                await asyncio.create_task(self._send_all(stream, send))
        except ClientDisconnect:
            if not self._is_sent:
                self._call.record.end("cancelled")
        except Exception as error:
            if isinstance(error, InvalidRequestError) and error.field == "constraint":
                error.field = scope.get(CONSTRAINT_PARAM)
            if not self._has_begun:
                raise
            self._call.record.fail(error)
            await _send(send, self._reply.error_event(error), is_last=True)

    async def _send_all(self, stream: CallStream, send: Send) -> None:
        await (self._stream if self._reply.is_stream else self._send_whole)(stream, send)
        self._is_sent = True

    async def _stream(self, stream: CallStream, send: Send) -> None:
        await self._begin(send, _STREAM_HEADERS)
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await self._send_events(stream, send)
        finally:
            keeping_alive.cancel()
        last = await self._frontend.off_loop(len(self._call.requests), self._reply.last_event)
        await _send(send, last, is_last=True)

    async def _send_events(self, stream: CallStream, send: Send) -> None:
        reply, spent = self._reply, 0
        async for delta in stream:
            if (cost := reply.cost(delta)) < _CHEAP:
                events = reply.events(delta)
            else:
                # Our time in writing it is not the client's in reading it.
                stream.left_at = None
                events = await self._frontend.off_loop(cost, functools.partial(reply.events, delta, encode_large))
                stream.left_at = monotonic()
            if events:
                await _send(send, events)
                self._silent_since = monotonic()
            # Neither reading nor sending gives up the loop while many completions have something to say.
            if (spent := spent + cost) > _CHEAP:
                spent = 0
                await asyncio.sleep(0)

    async def _keep_alive(self, send: Send) -> None:
        """Proxies cut a silent stream, and one can be silent for long: in the queue, or during a recovery."""
        interval_s = self._frontend.config.server.sse_keep_alive_s
        while True:
            if (silent_s := monotonic() - self._silent_since) >= interval_s:
                await _send(send, _COMMENT)
                silent_s = 0
            await asyncio.sleep(interval_s - silent_s)

    async def _send_whole(self, stream: CallStream, send: Send) -> None:
        deltas = await stream.whole()
        cost = await self._frontend.off_loop(20 * len(deltas), lambda: sum(map(self._reply.cost, deltas)))
        body = await self._frontend.off_loop(cost, lambda: self._reply.whole(deltas))
        await self._begin(send, whole_headers(body))
        await send_in_pieces(send, body)

    async def _begin(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_begun = True


def whole_headers(body: str) -> list[tuple[bytes, bytes]]:
    """For JSON in ASCII."""
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]


async def send_in_pieces(send: Send, body: str) -> None:
    """So that the call counts as open, for the limit and for a drain, until it has been read."""
    for start in range(0, len(body), _PIECE_BYTES):
        if start:
            await asyncio.sleep(0)
        await _send(send, body[start : start + _PIECE_BYTES], is_last=start + _PIECE_BYTES >= len(body))


async def _send(send: Send, text: str, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
