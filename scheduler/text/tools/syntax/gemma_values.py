"""Gemma 4's values: JSON with bare keys, and with a special token on each side of a string that has no escapes.

JSON's own strings are read too. A strict tool's grammar falls back on JSON for what it cannot say in Gemma's way.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader, encode_json
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.python_values import read_scalar

QUOTE = '<|"|>'
BARE_KEY = r'[^\s:"{}\[\],<]([^:"{}\[\],<]*[^\s:"{}\[\],<])?'
"""The keys that are read back as they were written."""
_MAX_DEPTH = 64
_BRACKETS = {"{": "}", "[": "]"}
_KEY, _WORD = re.compile(r"[^:}<]+"), re.compile(r"[^,}\]<]+")


def read_value(reader: ReplyReader, depth: int = 0) -> Reading[bool]:
    """Within an attempt. Passes one value, and says whether that was whole."""
    yield from reader.skip()
    first = yield from reader.sees(QUOTE, '"', *_BRACKETS)
    if first in _BRACKETS:
        return depth < _MAX_DEPTH and (yield from _items(reader, first, depth + 1))
    if first:
        return (yield from _string(reader) if first == QUOTE else reader.json_value(reader.argue))
    # Models sometimes leave the quotes off a short string.
    if word := (yield from reader.run(_WORD)).strip():
        reader.argue(read_scalar(word) or encode_json(word))
    return bool(word)


def write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{write_key(key)}:{write_value(item)}' for key, item in value.items())}}}"
    return f"[{','.join(map(write_value, value))}]" if isinstance(value, list | tuple) else json.dumps(value)


def write_key(key: Any) -> str:
    return str(key) if re.fullmatch(BARE_KEY, str(key)) or str(key).startswith(QUOTE) else f"{QUOTE}{key}{QUOTE}"


def _items(reader: ReplyReader, opening: str, depth: int) -> Reading[bool]:
    closing, separator = _BRACKETS[opening], ""
    reader.at += 1
    reader.argue(opening)
    while not (yield from reader.take(closing)):
        reader.argue(separator)
        if (opening == "{" and not (yield from _key(reader))) or not (yield from read_value(reader, depth)):
            return False
        if not ((yield from reader.take(",")) or (yield from reader.sees(closing))):
            return False
        separator = ", "
    reader.argue(closing)
    return True


def _key(reader: ReplyReader) -> Reading[bool]:
    """With its colon."""
    if not (yield from reader.sees(QUOTE, '"')):
        reader.argue(encode_json((yield from reader.run(_KEY)).strip()))
    elif not (yield from read_value(reader)):
        return False
    if is_whole := bool((yield from reader.take(":"))):
        reader.argue(": ")
    return is_whole


def _string(reader: ReplyReader) -> Reading[bool]:
    """A string can hold the quote token, which ends it only if the value around the string goes on properly."""

    def give(text: str) -> None:
        reader.argue(encode_json(text)[1:-1])

    reader.at += len(QUOTE)
    reader.argue('"')
    while (yield from reader.until(give, QUOTE)):
        reader.at += len(QUOTE)
        space = yield from reader.skip()
        if (yield from reader.peek()) in ("", ",", ":", *_BRACKETS.values()):
            reader.argue('"')
            return True
        give(QUOTE + space)
    return False
