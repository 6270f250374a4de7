"""MiniMax-M2: a block of `invoke` tags, with a tag for each parameter. Spaces around a value are part of it."""

import functools

from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_blocks
from phalanx.scheduler.text.tools.syntax.tagged import read_invoke, write_parameters

_OPEN, _CLOSE, _INVOKE = "<minimax:tool_call>", "</minimax:tool_call>", "<invoke name="
_TAGS = ParameterTags("<parameter name=", ">", "</parameter>", "</invoke>", quote='"', after_call=(_INVOKE, _CLOSE))

FORMAT = ToolFormat(
    sign=_OPEN,
    markers=(_OPEN, _CLOSE),
    read=lambda reader: read_blocks(reader, _OPEN, _INVOKE, _CLOSE, lambda: read_invoke(reader, _INVOKE, _TAGS)),
    layout=ToolCallLayout((f'{_INVOKE}"NAME">\n',), (), "\n", (_OPEN, "\n"), ("\n", _CLOSE), syntax=_TAGS),
    write_arguments=functools.partial(write_parameters, _TAGS),
)
