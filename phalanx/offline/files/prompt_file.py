"""Splits a file of prompts into numbered entries. A fault spoils only the entry that has it."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.host.encodings import decode_text

Entry = tuple[int, Any]
"""The line on which it starts, and its value or an InvalidRequestError."""

_JSON_START = re.compile(r"""\A\s*\[\s*["{]|^[ \t\ufeff]*\{\s*["'][\w ]+["']\s*:""", re.MULTILINE)
_BETWEEN = re.compile(r"[\s,\]\ufeff\x1a]*")
_SPACE = re.compile(r"\s*")
_OPENS_BLOCK = re.compile(r"[{\[][ \t]*\n")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NOT_UTF8 = "It has bytes that are not text; save the file as UTF-8."
_DECODER = json.JSONDecoder()


def read_entries(data: bytes, name: str, form: str = "auto") -> list[Entry]:
    try:
        text = decode_text(data, "surrogateescape")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is broken UTF-16 (at byte {error.start}); save it as UTF-8.") from None
    if text.count("\0") > len(text) / 20:
        raise InvalidRequestError(f"{name} is binary, or UTF-16 without its mark; save it as UTF-8 text.")
    if form == "auto":
        suffix = PurePath(name).suffix.lower()
        if suffix in (".csv", ".tsv"):
            raise InvalidRequestError(f"{name} is a table; save it as JSON Lines, or set --input-format text.")
        form = "json" if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.search(text) else "text"
    if not (entries := list(_json_entries(text) if form == "json" else _text_entries(text))):
        raise InvalidRequestError(f"{name} has no prompts.")
    return entries


def _text_entries(text: str) -> Iterator[Entry]:
    # Files that were joined have a byte order mark in the middle, and DOS ends one with ^Z.
    for number, line in enumerate(text.removesuffix("\x1a").split("\n"), 1):
        if (line := line.removeprefix("\ufeff")).strip():
            yield number, InvalidRequestError(_NOT_UTF8) if _UNDECODED.search(line) else line


def _json_entries(text: str) -> Iterator[Entry]:
    """Values on one line or several, with or without an array around them."""
    line, counted, end = 1, 0, 0
    while (start := _after(_BETWEEN, text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        if text[start] == "[" and _holds_prompts(text, start):
            end = start + 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = str(getattr(error, "msg", error)).removesuffix(" at")
            at = getattr(error, "pos", start)
            value = InvalidRequestError(f"It is not JSON: {reason} at {text[at : at + 20]!r}.")
            end = _next_value(text, start)
        yield line, InvalidRequestError(_NOT_UTF8) if _UNDECODED.search(text, start, end) else value
        # Each error counts the lines before it, which would take minutes in a large file that is all errors.
        if isinstance(value, InvalidRequestError) and start > 1 << 16:
            line += text.count("\n", start, end)
            text, counted, end = text[end:], 0, 0


def _holds_prompts(text: str, start: int) -> bool:
    """The array at `start` may instead be one prompt, of token ids or of messages."""
    try:
        first, _ = _DECODER.raw_decode(text, _after(_SPACE, text, start + 1))
    except RecursionError:
        return False
    except ValueError:
        return not text[:start].strip()
    return not (isinstance(first, int) or (isinstance(first, dict) and {"role", "content"} <= first.keys()))


def _next_value(text: str, start: int) -> int:
    """The next line that is not the inside or the end of the broken value at `start`."""
    margin = text.rfind("\n", 0, start) + 1
    indent = _after(_SPACE, text, margin) - margin
    pattern = rf"\n[ \t]{{0,{indent}}}[^\s}}\]]" if _OPENS_BLOCK.match(text, start) else r"\n"
    found = re.compile(pattern).search(text, start)
    return found.start() if found else len(text)


def _after(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
