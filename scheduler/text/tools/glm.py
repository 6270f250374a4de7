"""GLM-4.5 and later: the tool's name, and then tags around each key and each value. GLM-4.7 drops the line breaks."""

import functools

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_name, read_tagged
from phalanx.scheduler.text.tools.syntax.tagged import read_parameters, write_parameters

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_INNER = "<arg_key>", "</arg_key>", "</arg_value>", _CLOSE, "<arg_value>"
_TAGS = ParameterTags(*_INNER, follows_name=True, markers=_INNER)


def _call(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    reader.may_name_tool = True
    yield from reader.skip()
    name = yield from read_name(reader, _TAGS)
    reader.may_name_tool = False
    yield from reader.skip()
    if not ((yield from reader.sees(_TAGS.key, _CLOSE)) and reader.begin(name)):
        return False
    return (yield from read_parameters(reader, name, _TAGS))


def _format(sign: str, gap: str) -> ToolFormat:
    return ToolFormat(
        sign=sign,
        markers=(_OPEN, *_INNER),
        read=lambda reader: read_tagged(reader, (_OPEN,), lambda _: reader.attempt(_call(reader))),
        layout=ToolCallLayout((_OPEN, f"NAME{gap}"), (), gap, syntax=_TAGS),
        write_arguments=functools.partial(write_parameters, _TAGS._replace(gap=gap)),
    )


GLM45, GLM47 = _format("</arg_key>\n<arg_value>", "\n"), _format(_TAGS.key, "")
