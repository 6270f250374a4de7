"""Writes earlier tool calls as the model itself would have, for a template that has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.scheduler.text.templates.rewrites import function_of
from phalanx.scheduler.text.tools.format import ToolCallLayout
from phalanx.scheduler.text.tools.python_values import write_keywords


def write_calls(layout: ToolCallLayout, calls: Sequence[Mapping[str, Any]]) -> str:
    written = layout.separator.join(_write_call(layout, function_of(call)) for call in calls)
    return "".join((*layout.opening, written, *layout.closing))


def _write_call(layout: ToolCallLayout, function: Mapping[str, Any]) -> str:
    before, arguments = "".join(layout.before), function.get("arguments", {})
    name = _as_json(function["name"])[1:-1] if '"NAME"' in before else function["name"]
    if "<function=" in before:
        body = f"{_as_parameters(arguments)}</function>"
    elif before.endswith("("):
        body = f"{write_keywords(arguments)})"
    else:
        body = arguments if isinstance(arguments, str) else _as_json(arguments)
    return "".join((before.replace("NAME", name), body, *layout.after))


def _as_parameters(arguments: Mapping[str, Any] | str) -> str:
    """Qwen3-Coder's XML. Arguments that are no JSON object stay as they are."""
    if isinstance(arguments, str):
        return f"{arguments}\n"
    return "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else _as_json(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
