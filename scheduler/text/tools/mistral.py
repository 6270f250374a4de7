"""Mistral: after a tag, a JSON list of calls. Since Mistral Small 3.2, each has a tag, its name, and its arguments."""

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.syntax.json_calls import read_list

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _named(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_CALLS)
    name = yield from reader.word("[", "{")
    if (yield from reader.take(_ID)):
        yield from reader.word("[", "{")
    yield from reader.take(_ARGUMENTS)
    return (yield from reader.json_call(name and name.strip()))


def _calls(reader: ReplyReader) -> Reading[bool]:
    return (yield from read_list(reader, lambda: reader.take(_CALLS))) or (yield from reader.attempt(_named(reader)))


FORMAT = ToolFormat(
    sign=_CALLS,
    markers=(_CALLS, _ID, _ARGUMENTS),
    read=lambda reader: read_tagged(reader, (_CALLS,), _calls),
    layout=ToolCallLayout(separator=", ", opening=(_CALLS, "["), closing=("]",)),
)
NAMED = FORMAT._replace(sign=_ARGUMENTS, layout=ToolCallLayout((_CALLS, "NAME", _ARGUMENTS), (), ""))
