"""DeepSeek-V3.2's DSML: a block of `invoke` tags. Each parameter's tag says whether its value is a string."""

import functools

from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.templates.deepseek_v32 import DSML
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_blocks
from phalanx.scheduler.text.tools.syntax.tagged import read_invoke, write_parameters

_OPEN, _CLOSE, _INVOKE = f"<{DSML}function_calls>", f"</{DSML}function_calls>", f"<{DSML}invoke name="
_TAGS = ParameterTags(
    key=f"<{DSML}parameter name=",
    key_end=" string=",
    value_end=f"</{DSML}parameter>",
    call_end=f"</{DSML}invoke>",
    value='"true">',
    json_value='"false">',
    quote='"',
    after_call=(_INVOKE, _CLOSE),
    markers=(DSML,),
)

FORMAT = ToolFormat(
    sign=_OPEN,
    # llama.cpp's template, which conversions of the model carry.
    other_signs=("dsml_token + 'function_calls>",),
    markers=(_OPEN, DSML),
    read=lambda reader: read_blocks(reader, _OPEN, _INVOKE, _CLOSE, lambda: read_invoke(reader, _INVOKE, _TAGS)),
    layout=ToolCallLayout((f'{_INVOKE}"NAME">\n',), (), "\n", (_OPEN, "\n"), ("\n", _CLOSE), "\n\n", syntax=_TAGS),
    write_arguments=functools.partial(write_parameters, _TAGS),
)
