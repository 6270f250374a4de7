"""Qwen3-Coder: a tag for the function and one for each parameter. Only a tool's schema says which are not strings."""

import contextlib
from collections.abc import Mapping
from typing import Any

from phalanx.scheduler.text.replies.reader import Reader, decode_json, encode_json
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.format import Layout, ToolFormat, read_tagged

_OPEN, _CLOSE, _FUNCTION, _END = "<tool_call>", "</tool_call>", "<function=", "</function>"
_PARAMETER, _VALUE_ENDS = "<parameter=", ("\n</parameter>", "</parameter>")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
"""As its template writes them."""


def _call(reader: Reader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    if not ((yield from reader.take(_FUNCTION)) and reader.begin(name := (yield from reader.word(">")))):
        return False
    yield from reader.take(">")
    reader.argue("{")
    schemas, comma = _at(reader.tools[str(name)], "properties"), ""
    while (yield from reader.take(_PARAMETER)) and (key := (yield from reader.word(">"))) is not None:
        reader.at += len((yield from reader.sees(">\n")) or ">")
        reader.argue(f"{comma}{encode_json(key)}: ")
        if not (yield from _value(reader, _types(_at(schemas, key)))):
            return False
        comma = ", "
    if not (yield from reader.take(_END)):
        return False
    reader.argue("}")
    yield from reader.take(_CLOSE)
    return True


def _value(reader: Reader, types: set[str]) -> Reading[bool]:
    if types == {"string"}:
        reader.argue('"')
        if (yield from reader.until(lambda text: reader.argue(encode_json(text)[1:-1]), *_VALUE_ENDS)):
            reader.argue('"')
    else:
        parts: list[str] = []
        yield from reader.until(parts.append, *_VALUE_ENDS)
        reader.argue(_typed("".join(parts), types))
    return bool((yield from reader.take(_VALUE_ENDS[1])))


def _typed(text: str, types: set[str]) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        value = decode_json(_PYTHON.get(text.strip(), text))
        if value is None or types != {"string", "null"}:
            return encode_json(value)
    return encode_json(text)


def _types(schema: Any) -> set[str]:
    if isinstance(members := _at(schema, "anyOf") or _at(schema, "oneOf"), list):
        return {kind for member in members for kind in _types(member) or {"any"}}
    found = _at(schema, "type") or []
    return set(map(str, found if isinstance(found, list) else [found]))


def _at(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


FORMAT = ToolFormat(
    sign=_PARAMETER,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_tagged(reader, (_OPEN, _FUNCTION), lambda _: reader.attempt(_call(reader))),
    layout=Layout((_OPEN, "\n<function=NAME>\n"), ("\n", _CLOSE), "\n", arguments=r"(?s:.*)<\/function>"),
)
