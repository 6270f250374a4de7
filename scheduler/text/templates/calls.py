"""Writes earlier tool calls as the model itself would have, for a template that has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.scheduler.text.templates.rewrites import function_of
from phalanx.scheduler.text.tools.syntax.format import NUMBER, ToolCallLayout, ToolFormat, write_json


def write_calls(tool_format: ToolFormat | None, calls: Sequence[Mapping[str, Any]]) -> str:
    layout = (tool_format and tool_format.layout) or ToolCallLayout()
    write_arguments = tool_format.write_arguments if tool_format else write_json

    def write(index: int, function: Mapping[str, Any]) -> str:
        before = "".join(str(index) if text == NUMBER else text for text in layout.before)
        name = json.dumps(function["name"], ensure_ascii=False)[1:-1] if '"NAME"' in before else function["name"]
        return "".join((before.replace("NAME", name), write_arguments(function.get("arguments", {})), *layout.after))

    written = layout.separator.join(write(index, function_of(call)) for index, call in enumerate(calls))
    return "".join((*layout.opening, written, *layout.closing))
