"""Qwen3-Coder's XML format: a tag for the function and one for each parameter.

Nothing in a value is escaped, so a value can hold the format's own tags. A closing tag ends the value only if the call
goes on properly after it, and if it does not pair with an opening tag inside the value.
"""

from collections.abc import Container
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader, decode_json, encode_json
from phalanx.scheduler.text.replies.scanner import Reading, Sink
from phalanx.scheduler.text.tools.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.xml_values import NULLS, VALUE_END, bare_text, parameters_of, to_json, types_of

_OPEN, _CLOSE, _FUNCTION, _END = "<tool_call>", "</tool_call>", "<function=", "</function>"
_PARAMETER, _VALUE_ENDS = "<parameter=", (VALUE_END, VALUE_END.lstrip())


def _call(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    if not ((yield from reader.take(_FUNCTION)) and reader.begin(name := (yield from reader.word(">")))):
        return False
    yield from reader.take(">")
    reader.expect(name, "xml")
    reader.argue("{")
    tool, keys = reader.tools[str(name)], set[str]()
    while (yield from reader.take(_PARAMETER)) and (key := (yield from reader.word(">"))) is not None:
        reader.at += len((yield from reader.sees(">\n")) or ">")
        reader.argue(f"{', ' if keys else ''}{encode_json(key)}: ")
        keys.add(key)
        schema = parameters_of(tool).get(key)
        if not (yield from _value(reader, schema, tool, keys, name in reader.strict and schema is not None)):
            return False
    if not (yield from reader.take(_END)):
        return False
    reader.argue("}")
    reader.end_expected(is_whole=True)
    yield from reader.take(_CLOSE)
    return True


def _value(reader: ReplyReader, schema: Any, tool: Any, keys: Container[str], is_strict: bool) -> Reading[bool]:
    """Passes a value and its closing tag. A string is given as it comes."""

    def read(sink: Sink) -> Reading[bool]:
        return _strict_text(reader, sink) if is_strict else _text(reader, sink, keys)

    types, bare = types_of(schema, tool), bare_text(schema, tool) if is_strict else None
    if (not bare.may_be_null) if bare else (types == {"string"} and not is_strict):
        reader.argue('"')
        is_whole = yield from read(lambda text: reader.argue(encode_json(text)[1:-1]))
        reader.argue('"' * is_whole)
        return is_whole
    parts: list[str] = []
    is_whole, text = (yield from read(parts.append)), "".join(parts)
    if bare:
        reader.argue(encode_json(None if text in NULLS else text))
    else:
        reader.argue(text if is_strict and _is_json(text) else to_json(text, set() if is_strict else types))
    return is_whole


def _is_json(text: str) -> bool:
    try:
        decode_json(text)
    except ValueError:
        return False
    return True


def _strict_text(reader: ReplyReader, sink: Sink) -> Reading[bool]:
    """Ends where a strict tool's grammar ends it: at the first closing tag that begins a line."""
    end = (yield from reader.sees(_VALUE_ENDS[1])) or (yield from reader.until(sink, VALUE_END))
    reader.at += len(end)
    return bool(end)


def _text(reader: ReplyReader, sink: Sink, keys: Container[str]) -> Reading[bool]:
    """If no closing tag is sure to end the value, the first that might does. The text after that one is held back."""
    depth, held, fallback = 0, list[str](), -1

    def give(text: str) -> None:
        (held.append if fallback >= 0 else sink)(text)

    while tag := (yield from reader.until(give, *_VALUE_ENDS, _PARAMETER)):
        reader.at = after = reader.at + len(tag)
        if tag == _PARAMETER:
            # Once a reply has shown that its tags do not pair up, each later value would be read to the reply's end.
            depth += reader.pairs_tags
        else:
            might_end, is_sure = yield from _look_ahead(reader, keys)
            reader.at = after
            if is_sure and not depth:
                sink("".join(held))
                return True
            if might_end and not reader.pairs_tags:
                return True
            fallback, depth = after if might_end and fallback < 0 else fallback, max(depth - 1, 0)
        give(tag if fallback != after else "")
        held += [tag] * (fallback == after)
    if fallback >= 0:
        reader.at, reader.pairs_tags = fallback, False
    return fallback >= 0


def _look_ahead(reader: ReplyReader, keys: Container[str]) -> Reading[tuple[bool, bool]]:
    """After a closing tag: whether the call might go on from here, and whether it goes on just as it should."""
    if (following := (yield from reader.take(_PARAMETER, _END))) == _PARAMETER:
        return True, (yield from reader.word(">", "\n")) not in keys
    if following:
        return True, bool((yield from reader.take(_CLOSE, _OPEN, _FUNCTION))) or not (yield from reader.peek())
    is_cut_short = reader.has_ended and reader.may_begin((_PARAMETER, _END), reader.at)
    return is_cut_short, False


FORMAT = ToolFormat(
    sign=_PARAMETER,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_tagged(reader, (_OPEN, _FUNCTION), lambda _: reader.attempt(_call(reader))),
    layout=ToolCallLayout((_OPEN, "\n<function=NAME>\n"), ("\n", _CLOSE), "\n", arguments=r"(?s:.*)<\/function>"),
)
