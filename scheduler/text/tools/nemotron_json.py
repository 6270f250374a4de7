"""Nemotron Nano 2: a JSON list of calls between two tags. Nemotron 3 writes Qwen3-Coder's format instead."""

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.syntax.json_calls import read_list

_OPEN, _CLOSE = "<TOOLCALL>", "</TOOLCALL>"


def _calls(reader: ReplyReader) -> Reading[bool]:
    if has_calls := (yield from read_list(reader, lambda: reader.take(_OPEN))):
        yield from reader.take(_CLOSE)
    return has_calls


FORMAT = ToolFormat(
    sign=_OPEN,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_tagged(reader, (_OPEN,), _calls),
    layout=ToolCallLayout(separator=", ", opening=(_OPEN, "["), closing=("]", _CLOSE)),
)
