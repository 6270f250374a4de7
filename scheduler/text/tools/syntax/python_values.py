"""Reads Python's literals, and JSON's, into a call's arguments as they stream. Nothing is evaluated.

`ast` would need the whole call first, and it refuses what models write: quotes and line breaks that are not escaped.
"""

import contextlib
import json
import re
import string
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from phalanx.scheduler.text.replies.reader import ReplyReader, encode_json
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.xml_values import CONSTANTS

_MAX_DEPTH = 64
_QUOTES = ("'", '"')
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Leniency(NamedTuple):
    """How to tell where a string ends, if it may have quotes that are not escaped."""

    is_end: Callable[[int, int], Reading[bool]]
    """Reads on from a quote. It is given the string's earlier bare quotes and its open parentheses, as counts."""
    limit: str
    """A string that has had a bare quote cannot go on past this tag."""


def read_value(reader: ReplyReader, leniency: Leniency | None, depth: int = 0) -> Reading[bool]:
    """Within an attempt. Passes one literal, and says whether that was whole."""
    yield from reader.skip()
    if (first := (yield from reader.peek())) in _QUOTES:
        return (yield from _string(reader, leniency, is_json=first == '"' and (depth > 0 or not leniency)))
    if first in _BRACKETS:
        inner = leniency and leniency._replace(is_end=lambda *_: _ends_item(reader))
        return depth < _MAX_DEPTH and (yield from _items(reader, first, inner, depth + 1))
    reader.argue(written := read_scalar((yield from reader.run(_WORD))))
    return bool(written)


def read_scalar(word: str) -> str:
    """As JSON. Empty if the word is no constant and no finite number."""
    if word in CONSTANTS:
        return encode_json(CONSTANTS[word])
    if _JSON_NUMBER.fullmatch(word):
        return word
    # Such as 07, 1_000 and .5
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return encode_json(kind(word))
    return ""


def write_keywords(arguments: Mapping[str, Any] | str) -> str:
    """What goes between a call's parentheses. Arguments that are no JSON object stay as they are."""
    if isinstance(arguments, str):
        return arguments
    return ", ".join(
        f"{key}={value if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}"
        for key, value in arguments.items()
    )


def _items(reader: ReplyReader, opening: str, leniency: Leniency | None, depth: int) -> Reading[bool]:
    is_mapping, separator = opening == "{", ""
    reader.at += 1
    reader.argue("{" if is_mapping else "[")
    while not (yield from reader.take(_BRACKETS[opening])):
        reader.argue(separator)
        if is_mapping and not (yield from _key(reader, leniency, depth)):
            return False
        if not (yield from read_value(reader, leniency, depth)):
            return False
        if not ((yield from reader.take(",")) or (yield from reader.sees(_BRACKETS[opening]))):
            return False
        separator = ", "
    reader.argue("}" if is_mapping else "]")
    return True


def _key(reader: ReplyReader, leniency: Leniency | None, depth: int) -> Reading[bool]:
    """With its colon. JSON has only strings for keys, so a number becomes one."""
    if (yield from reader.sees(*_QUOTES)):
        is_whole = yield from read_value(reader, leniency, depth)
    elif is_whole := bool(written := read_scalar((yield from reader.run(_WORD)))):
        reader.argue(f'"{written}"')
    if is_whole := is_whole and bool((yield from reader.take(":"))):
        reader.argue(": ")
    return is_whole


def _ends_item(reader: ReplyReader) -> Reading[bool]:
    return bool((yield from reader.take(",", ":", *_BRACKETS.values()))) or not (yield from reader.peek())


def _string(reader: ReplyReader, leniency: Leniency | None, is_json: bool) -> Reading[bool]:
    quote, quotes, parentheses = (yield from reader.peek()), 0, 0
    if leniency and (yield from reader.sees(quote * 3)):
        quote *= 3

    def give(text: str) -> None:
        nonlocal parentheses
        parentheses += text.count("(") - text.count(")")
        reader.argue(encode_json(text)[1:-1])

    reader.at += len(quote)
    reader.argue('"')
    limits: tuple[str, ...] = ()
    while (mark := (yield from reader.until(give, quote, "\\", *limits))) in (quote, "\\"):
        reader.at = after = reader.at + len(mark)
        if mark == "\\":
            give((yield from _escaped(reader, is_json)))
            continue
        is_end = not leniency or (yield from leniency.is_end(quotes, parentheses))
        reader.at = after
        if is_end or not leniency:
            reader.argue('"')
            return True
        quotes, limits = quotes + 1, (leniency.limit,)
        give(mark)
    return False


def _escaped(reader: ReplyReader, is_json: bool) -> Reading[str]:
    """After a backslash. As in Python, a backslash that begins no escape stands for itself."""
    start, code = reader.at, (yield from reader.peek())
    if digits := (yield from _digits(reader, string.octdigits, 3)):
        return chr(int(digits, 8))
    reader.at += len(code)
    if code in _ESCAPES or (is_json and code == "/"):
        return _ESCAPES.get(code, code)
    if count := _HEX_DIGITS.get(code):
        digits = yield from _digits(reader, string.hexdigits, count)
        if len(digits) == count and int(digits, 16) <= sys.maxunicode:
            return chr(int(digits, 16))
    reader.at = start
    return "\\"


def _digits(reader: ReplyReader, allowed: str, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from reader.peek())) and digit in allowed:
        digits, reader.at = digits + digit, reader.at + 1
    return digits
