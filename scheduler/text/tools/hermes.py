"""Hermes, Qwen and Granite 4: text, with each call as JSON between two tags."""

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.syntax.json_calls import read_call

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _call(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    is_whole = yield from read_call(reader)
    # Models also end their turn in place of closing the last call.
    return bool((yield from reader.take(_CLOSE)) or not (yield from reader.peek())) and is_whole


FORMAT = ToolFormat(
    sign=_OPEN,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_tagged(reader, (_OPEN,), lambda _: reader.attempt(_call(reader))),
    layout=ToolCallLayout((_OPEN, '\n{"name": "NAME", "arguments": '), ("}\n", _CLOSE), "\n"),
)
