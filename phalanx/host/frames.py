"""How a process talks to its child: frames on a socket pair. The two agree on what kinds and subjects mean."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_HEADER = struct.Struct("<BQI")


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

    def feed(self, data: bytes) -> list[Frame]:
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
