"""A grammar process, as the scheduler sees it."""

import asyncio
import contextlib
import json
import socket
from typing import Any

from phalanx.processes import Child
from phalanx.scheduler.grammars import wire

TIMEOUT_S = 20


class ProcessLostError(Exception):
    """It crashed, or was killed for taking too long."""


class GrammarProcess:
    def __init__(self, start: bytes) -> None:
        self.is_lost = False
        self._answers: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._unsent = [wire.frame(0, wire.START, start)]
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = Child("phalanx.scheduler.grammars.matchers", [str(theirs.fileno())], [theirs.fileno()])
        self._reading = asyncio.create_task(self._read(ours))

    async def advance(self, guide: int, job: dict[str, Any]) -> tuple[int, bytes]:
        """One at a time for each guide."""
        answer = self._answers[guide] = asyncio.Future[tuple[int, bytes]]()
        self._send(wire.frame(guide, wire.ADVANCE, json.dumps(job).encode()))
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await answer
        except TimeoutError:
            self.is_lost = True
            self._child.kill()
            raise ProcessLostError(f"it took llguidance over {TIMEOUT_S} s") from None
        finally:
            del self._answers[guide]

    def forget(self, guide: int) -> None:
        self._send(wire.frame(guide, wire.CLOSE))

    async def close(self) -> None:
        self._child.kill()
        await asyncio.shield(self._reading)

    def _send(self, frame: bytes) -> None:
        if self._writer is None:
            self._unsent.append(frame)
        elif not self._writer.is_closing():
            self._writer.write(frame)

    async def _read(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        self._writer.write(b"".join(self._unsent))
        self._unsent.clear()
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                guide, length, kind = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                payload = await reader.readexactly(length)
                if (answer := self._answers.get(guide)) and not answer.done():
                    answer.set_result((kind, payload))
        self.is_lost = True
        self._writer.close()
        how = await self._child.wait(2)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ProcessLostError(f"llguidance {how or 'stopped answering'}"))
