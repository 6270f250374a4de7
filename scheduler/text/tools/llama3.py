"""Llama 3: a reply of calls as JSON objects, perhaps after a tag."""

from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat
from phalanx.scheduler.text.tools.syntax.json_calls import read_bare

_TAG = "<|python_tag|>"

FORMAT = ToolFormat(
    sign="ipython",
    markers=(_TAG,),
    read=lambda reader: read_bare(reader, _TAG),
    layout=ToolCallLayout(before=('{"name": "NAME", "parameters": ',), lead=_TAG),
)
