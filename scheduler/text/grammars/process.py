"""A grammar process, as the scheduler sees it."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Sequence

from phalanx.host.frames import Frame, FrameBuffer, frame
from phalanx.host.logs import log
from phalanx.host.processes import Child
from phalanx.scheduler.sampling import Constraint
from phalanx.scheduler.text.grammars import wire

MAX_SILENCE_S = 20


class ProcessLostError(Exception):
    """It crashed, hung or passed a limit, and this guide may be the cause."""


class BystanderError(ProcessLostError):
    """It passed a limit, and nothing points to this guide."""


class GrammarProcess:
    def __init__(self, start: bytes) -> None:
        self.is_lost = False
        self.has_overrun = False
        """Whether it was lost because it passed a limit."""
        self._answers: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._defined: set[int] = set()
        self._heard_at = 0.0
        self._loss: tuple[type[ProcessLostError], str] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._unsent = [frame(wire.START, start)]
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = Child("phalanx.scheduler.text.grammars.matchers", [str(theirs.fileno())], [theirs.fileno()])
        self._reading = asyncio.create_task(self._read(ours))

    def define(self, grammar: int, constraint: Constraint) -> None:
        """Sends it, unless the process has it."""
        if grammar not in self._defined:
            self._defined.add(grammar)
            line = json.dumps({"kind": constraint.kind, "or_calls": constraint.or_calls})
            self._send(wire.DEFINE, grammar, f"{line}\n{constraint.text}".encode(errors="surrogatepass"))

    def forget(self, grammar: int) -> None:
        if grammar in self._defined:
            self._defined.remove(grammar)
            self._send(wire.FORGET, grammar)

    async def advance(
        self, guide: int, grammar: int, token_ids: Sequence[int | str], guesses: Sequence[int] = ()
    ) -> tuple[int, bytes]:
        """One at a time for each guide."""
        if not self._answers:
            self._heard_at = time.monotonic()
        answer = self._answers[guide] = asyncio.Future[tuple[int, bytes]]()
        self._send(wire.ADVANCE, guide, json.dumps([grammar, token_ids, guesses]).encode())
        try:
            kind, payload = await answer
        finally:
            del self._answers[guide]
        if kind == wire.SUSPECTED:
            raise ProcessLostError(payload.decode())
        return kind, payload

    def close_guide(self, guide: int) -> None:
        self._send(wire.CLOSE, guide)

    async def aclose(self) -> None:
        self._child.kill()
        await asyncio.shield(self._reading)

    def _lose(self, kind: type[ProcessLostError], reason: str) -> tuple[type[ProcessLostError], str]:
        """The first reason stands."""
        self.is_lost, self._loss = True, self._loss or (kind, reason)
        return self._loss

    def _send(self, kind: int, subject: int, payload: bytes = b"") -> None:
        if self._writer is None:
            self._unsent.append(frame(kind, payload, subject))
        elif not (self.is_lost or self._writer.is_closing()):
            self._writer.write(frame(kind, payload, subject))

    async def _kill_if_silent(self) -> None:
        """A long queue is no fault of the process, as long as it answers someone or says that it is busy."""
        while not self._answers or time.monotonic() - self._heard_at < MAX_SILENCE_S:  # noqa: ASYNC110
            await asyncio.sleep(1)
        self._lose(ProcessLostError, f"llguidance gave no sign of life for {MAX_SILENCE_S} s")
        self._child.kill()

    async def _read(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        self._writer.write(b"".join(self._unsent))
        self._unsent.clear()
        watching = asyncio.create_task(self._kill_if_silent())
        received = FrameBuffer()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                self._heard_at = time.monotonic()
                for heard in received.feed(data):
                    self._hear(heard)
        self.is_lost = True
        watching.cancel()
        self._writer.close()
        how = await self._child.wait(2)
        self._child.kill()
        error, reason = self._lose(ProcessLostError, f"llguidance {how or 'stopped answering'}")
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(error(reason))

    def _hear(self, heard: Frame) -> None:
        kind, guide, payload = heard
        if kind == wire.ENDING:
            log.warning("A grammar passed a limit, so its process is replaced", reason=payload.decode())
            self.has_overrun = True
            self._lose(BystanderError, payload.decode())
        elif (answer := self._answers.get(guide)) and not answer.done():
            answer.set_result((kind, payload))
