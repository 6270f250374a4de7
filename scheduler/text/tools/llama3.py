"""Llama 3: a reply of calls as JSON objects, perhaps after a tag."""

from phalanx.scheduler.text.tools.format import Layout, ToolFormat
from phalanx.scheduler.text.tools.json_calls import read_bare

_TAG = "<|python_tag|>"

FORMAT = ToolFormat(
    sign="ipython",
    markers=(_TAG,),
    read=lambda reader: read_bare(reader, _TAG),
    layout=Layout(before=('{"name": "NAME", "parameters": ',), lead=_TAG),
)
