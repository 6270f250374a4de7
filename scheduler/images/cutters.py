"""The processes that cut pictures, as the scheduler sees them."""

import asyncio
import json
import os
import socket

from phalanx.errors import InvalidRequestError, UnavailableError
from phalanx.host.frames import Frame, FrameBuffer, frame
from phalanx.host.processes import Child
from phalanx.scheduler.images import cutter

CUT_TIMEOUT_S = 60
_PROCESSES = 2
"""So that one huge picture does not hold up the small ones."""


class _Process:
    def __init__(self, start: bytes) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # numpy would start a thread for each core, and has no use for them.
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
            # A JPEG in several scans is held whole even if it is not marked progressive. libjpeg stops at this limit.
            environment |= {"JPEGMEM": "620M"}
            try:
                self.child = Child(cutter.__name__, [str(theirs.fileno())], [theirs.fileno()], environment)
            except OSError as error:
                self._socket.close()
                raise UnavailableError(f"Cannot start a process to decode images: {error.strerror}.") from None
        self._starting = asyncio.create_task(self._send(frame(cutter.START, start)))

    async def ask(self, kind: int, payload: bytes) -> list[Frame]:
        await self._starting
        await self._send(frame(kind, payload))
        buffer, frames = FrameBuffer(), list[Frame]()
        while not frames or frames[-1].kind == cutter.PIXELS:
            if not (data := await asyncio.get_running_loop().sock_recv(self._socket, 1 << 20)):
                raise ConnectionError
            frames += buffer.feed(data)
            # A socket that always has more never gives up the loop.
            await asyncio.sleep(0)
        return frames

    async def end(self) -> str:
        """Returns how it ended."""
        self._starting.cancel()
        await asyncio.gather(self._starting, return_exceptions=True)
        self.child.kill()
        self._socket.close()
        return await self.child.wait(2)

    async def _send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)


class Cutters:
    """One starts at once, and another when two pictures meet."""

    def __init__(self, config_json: str, settings_json: str) -> None:
        self._start = json.dumps([config_json, settings_json]).encode()
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle = [_Process(self._start)]

    async def cut(self, kind: int, payload: bytes) -> tuple[list[bytes], bytes]:
        """The payloads of the PIXELS frames, and of the CUT. An error's message is the rest of a sentence."""
        await self._turns.acquire()
        # A caller that leaves must not cost a process, which takes seconds to start.
        job = asyncio.create_task(self._run(kind, payload))
        job.add_done_callback(lambda _: self._turns.release())
        *pixels, last = await asyncio.shield(job)
        if last.kind == cutter.REFUSAL:
            raise InvalidRequestError(last.payload.decode())
        return [each.payload for each in pixels], last.payload

    async def close(self) -> None:
        await asyncio.gather(*(process.end() for process in self._idle))

    async def _run(self, kind: int, payload: bytes) -> list[Frame]:
        reason = ""
        # A process can die for reasons of its own, so a picture is blamed only for a fresh one.
        for is_retry in (False, True):
            process = self._idle.pop() if self._idle and not is_retry else _Process(self._start)
            try:
                async with asyncio.timeout(CUT_TIMEOUT_S):
                    frames = await process.ask(kind, payload)
            except TimeoutError:
                await process.end()
                reason = f"took over {CUT_TIMEOUT_S} s to decode"
                break
            except OSError:
                reason = f"cannot be decoded: the process that tried {await process.end()}"
            else:
                self._idle.append(process)
                return frames
        return [Frame(cutter.REFUSAL, 0, reason.encode())]
