"""Runs a call for as long as its client stays, and sends what it generates."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from phalanx.scheduler.frontend import Call, Frontend
from phalanx.scheduler.generation import Generation
from phalanx.scheduler.http.encoding import encode, encode_large
from phalanx.scheduler.http.errors import error_body
from phalanx.scheduler.http.replies import Reply

_CHEAP = 2_000
_PIECE_BYTES = 256 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = "data: [DONE]\n\n"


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


class Delivery(Response):
    """Queues the call before it sends a header, so that a refusal is a status."""

    def __init__(self, frontend: Frontend, call: Call, reply: Reply) -> None:
        super().__init__()
        self._frontend = frontend
        self._call = call
        self._reply = reply
        self._has_begun = self._is_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with while_connected(receive), self._frontend.generate(self._call) as generation:
                # In a task of its own, or every delta would resume each of the framework's twenty layers.
                await asyncio.create_task(self._send_all(generation, send))
        except ClientDisconnect:
            if not self._is_sent:
                self._call.record.end("cancelled")
        except Exception as error:
            if not self._has_begun:
                raise
            self._call.record.fail(error)
            await _send(send, f"data: {encode(error_body(error))}\n\n{_DONE}", is_last=True)

    async def _send_all(self, generation: Generation, send: Send) -> None:
        await (self._stream if self._reply.is_stream else self._send_whole)(generation, send)
        self._is_sent = True

    async def _stream(self, generation: Generation, send: Send) -> None:
        reply = self._reply
        await self._begin(send, _STREAM_HEADERS)
        async for delta in generation:
            if (cost := reply.cost(delta)) < _CHEAP:
                events = reply.events(delta)
            else:
                events = await self._frontend.off_loop(cost, functools.partial(reply.events, delta, encode_large))
            await _send(send, events)
        await _send(send, reply.last_event() + _DONE, is_last=True)

    async def _send_whole(self, generation: Generation, send: Send) -> None:
        deltas = await generation.whole()
        body = await self._frontend.off_loop(sum(map(self._reply.cost, deltas)), lambda: self._reply.whole(deltas))
        await self._begin(send, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))])
        # In pieces, so that the call counts as open, for the limit and for a drain, until it has been read.
        for start in range(0, len(body), _PIECE_BYTES):
            await _send(send, body[start : start + _PIECE_BYTES], is_last=start + _PIECE_BYTES >= len(body))

    async def _begin(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_begun = True


async def _send(send: Send, text: str, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
