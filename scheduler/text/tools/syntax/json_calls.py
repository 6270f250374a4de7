"""Calls written as {"name": ..., "arguments": ...}, which most formats share. Forced calls are nothing but these."""

from collections.abc import Callable
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader, decode_json, encode_json, read_text
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat

_ARGUMENTS = ("arguments", "parameters")
_DEMANDS = {"required", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
"""The keywords with which a schema can rule out an empty object."""


def read_call(reader: ReplyReader) -> Reading[bool]:
    """Its arguments are streamed if they are an object, and come after its name."""
    fields, has_begun, mark = dict[str, Any](), False, (yield from reader.take("{"))
    if mark:
        reader.expect("", "name")
    try:
        while mark in ("{", ","):
            if (yield from reader.take('"')) == "" or (key := (yield from reader.word('"'))) is None:
                return False
            if not fields:
                reader.end_expected()
            if not ((yield from reader.take('"')) and (yield from reader.take(":"))):
                return False
            yield from reader.skip()
            if key in _ARGUMENTS and "name" in fields and not has_begun and (yield from reader.peek()) == "{":
                if not (has_begun := reader.begin(fields["name"]) and (yield from reader.json_arguments())):
                    return False
            else:
                fields[key] = yield from _value(reader)
                if key == "name" and not has_begun:
                    reader.expect(fields[key], "field")
            mark = yield from reader.take(",", "}")
        return bool(mark) and (has_begun or _begin_late(reader, fields))
    except (ValueError, RecursionError):
        return False


def read_list(reader: ReplyReader, lead: Callable[[], Reading[object]]) -> Reading[bool]:
    """A JSON list of calls, after whatever `lead` passes."""

    def first() -> Reading[bool]:
        yield from lead()
        return bool((yield from reader.take("["))) and (yield from read_call(reader))

    def another() -> Reading[bool]:
        return bool((yield from reader.take(","))) and (yield from read_call(reader))

    if not (yield from reader.attempt(first())):
        return False
    while (yield from reader.attempt(another())):
        pass
    yield from reader.take("]")
    return True


def read_bare(reader: ReplyReader, *leads: str) -> Reading[None]:
    """A reply that begins with calls, with semicolons between them."""

    def call() -> Reading[bool]:
        yield from reader.skip("; \n" if reader.calls else "")
        yield from reader.take_tag(*leads)
        return (yield from read_call(reader))

    while (yield from reader.attempt(call())):
        pass
    if reader.calls:
        separator = yield from reader.skip("; \n")
        reader.say(separator if (yield from reader.peek()) else "")
    yield from read_text(reader)


def _value(reader: ReplyReader) -> Reading[Any]:
    parts: list[str] = []
    yield from reader.json_value(parts.append)
    return decode_json("".join(parts))


def _begin_late(reader: ReplyReader, fields: dict[str, Any]) -> bool:
    arguments: Any = next((fields[key] for key in _ARGUMENTS if key in fields), {})
    arguments = decode_json(arguments) if isinstance(arguments, str) else arguments
    written, name = encode_json(arguments), fields.get("name")
    # No grammar has held these arguments, so a strict tool's call counts only if it rightly has none.
    if isinstance(name, str) and name in reader.strict and (arguments or reader.tools[name].keys() & _DEMANDS):
        return False
    if has_begun := isinstance(arguments, dict) and reader.begin(name):
        reader.argue(written)
    return has_begun


FORMAT = ToolFormat("", (), read_bare, ToolCallLayout())
