"""Qwen3-Coder's XML format: a tag for the function and one for each parameter, whose value is on lines of its own."""

import functools

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.syntax.tagged import read_parameters, write_parameters
from phalanx.scheduler.text.tools.syntax.xml_values import VALUE_END

_OPEN, _CLOSE, _FUNCTION = "<tool_call>", "</tool_call>", "<function="
_TAGS = ParameterTags("<parameter=", ">", VALUE_END, "</function>", "\n", after_call=(_CLOSE, _OPEN, _FUNCTION))


def _call(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    if not ((yield from reader.take(_FUNCTION)) and reader.begin(name := (yield from reader.word(">")))):
        return False
    yield from reader.take(">")
    reader.expect(name, "xml")
    if is_whole := (yield from read_parameters(reader, str(name), _TAGS)):
        yield from reader.take(_CLOSE)
    return is_whole


FORMAT = ToolFormat(
    sign=_TAGS.key,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_tagged(reader, (_OPEN, _FUNCTION), lambda _: reader.attempt(_call(reader))),
    layout=ToolCallLayout((_OPEN, "\n<function=NAME>\n"), ("\n", _CLOSE), "\n", arguments=r"(?s:.*)<\/function>"),
    write_arguments=functools.partial(write_parameters, _TAGS),
)
