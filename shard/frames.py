"""The wire between a shard's service and its worker: protobuf messages on a socket pair."""

import enum
import struct

HEADER = struct.Struct("<BI")
"""A frame's kind and its length."""


class Kind(enum.IntEnum):
    CONTROL = 0
    """A ControlRequest to the worker, or a WorkerStatus from it."""
    STEP = 1
    """A StepRequest to the worker, or a StepResponse from it."""


def frame(kind: Kind, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload
