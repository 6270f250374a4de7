"""What the scheduler and a grammar process say to each other."""

import struct
from typing import Any

HEADER = struct.Struct("<QIB")
"""A guide's id, the length of what follows, and its kind."""

# To the process, with JSON after them.
START, ADVANCE, CLOSE = range(3)
# From it, with a mask, a mask that took long, or the text of an error.
MASK, SLOW_MASK, ERROR = range(3)

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given the choice, a model can fill all of its output with white space."""


def frame(guide: int, kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(guide, len(payload), kind) + payload
