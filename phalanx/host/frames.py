"""How a process talks to its child: frames on a socket pair. The two agree on what kinds and subjects mean."""

import asyncio
import socket
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, cast

_HEADER = struct.Struct("<BQI")
_READ_BYTES = 256 << 10


class Frame(NamedTuple):
    kind: int
    subject: int
    payload: bytes


def frame(kind: int, payload: bytes = b"", subject: int = 0) -> bytes:
    return _HEADER.pack(kind, subject, len(payload)) + payload


def read_frames(stream: BinaryIO) -> Iterator[Frame]:
    """Blocks, and ends when the other side has gone."""
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, subject, length = _HEADER.unpack(header)
        if len(payload := stream.read(length)) == length:
            yield Frame(kind, subject, payload)


class FrameBuffer:
    """For a reader that must not block."""

    def __init__(self) -> None:
        self._received = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Frame]:
        """Returns the frames that these bytes complete."""
        received, frames = self._received, []
        received += data
        while len(received) >= _HEADER.size:
            kind, subject, length = _HEADER.unpack_from(received)
            if len(received) < (end := _HEADER.size + length):
                break
            frames.append(Frame(kind, subject, bytes(received[_HEADER.size : end])))
            del received[:end]
        return frames


class FrameSocket(asyncio.BufferedProtocol):
    """Frames in both directions on an event loop. A frame costs one system call, and wakes no task or thread."""

    def __init__(self, on_frame: Callable[[Frame], None]) -> None:
        self.closed = asyncio.Event()
        """Set once all that the other side sent has been passed to `on_frame`, or after `abort`."""
        self._on_frame = on_frame
        self._buffer, self._received = memoryview(bytearray(_READ_BYTES)), FrameBuffer()
        self._unsent: list[bytes] = []
        self._transport: asyncio.Transport | None = None

    async def connect(self, wire: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=wire)

    def send(self, kind: int, payload: bytes) -> None:
        """Never waits, so the caller must limit what it sends to a process that has frozen."""
        if self._transport is None:
            self._unsent.append(frame(kind, payload))
        elif not self._transport.is_closing():
            self._transport.write(frame(kind, payload))

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        for each in self._received.feed(self._buffer[:nbytes]):
            self._on_frame(each)
