"""JSON for responses. It is ASCII, because some clients of a stream take U+2028 or U+0085 for the end of a line."""

import json
from typing import Any

_SLICE = 256

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode_large(value: Any) -> str:
    """The same text as `encode`, which holds the GIL throughout, made a slice at a time."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{encode(key)}:{encode_large(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > _SLICE:
        return "[" + ",".join(encode(value[i : i + _SLICE])[1:-1] for i in range(0, len(value), _SLICE)) + "]"
    return encode(value)
