"""Finds what a template leaves out, by rendering a copy of the conversation with a number in place of each text.

The real texts will not do: templates trim, escape and cut them, and a short one may be in the prompt by chance.
"""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_of, function_of, with_function

_MARK = re.compile(r"73915(\d{7})51937")


class ChatPart(Enum):
    SYSTEM = "system messages"
    TOOLS = "the tools"
    CALLS = "tool calls"
    REMARKS = "the text that comes with tool calls"
    RESULTS = "the results of tools"


def left_out(chat: Chat, render: Callable[[Chat], str]) -> set[ChatPart | str]:
    """Parts, and roles that are none of the usual ones. How much of the dialogue to show is the template's choice."""
    marked: list[ChatPart | str | None] = []

    def mark(part: ChatPart | str | None) -> str:
        marked.append(part)
        return f"73915{len(marked) - 1:07}51937"

    def mark_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
        is_text, number = isinstance(function_of(call).get("arguments"), str), mark(ChatPart.CALLS)
        return with_function(call, arguments=f'{{"a": "{number}"}}' if is_text else {"a": number})

    def mark_turn(turn: Turn) -> Turn:
        calls = {"tool_calls": list(map(mark_call, calls_of(turn)))} if calls_of(turn) else {}
        return {**turn, **calls, "content": turn["content"] and mark(_part_of(turn))}

    def mark_tool(tool: Any) -> Any:
        # transformers also takes Python functions.
        if not isinstance(tool, Mapping):
            return tool
        number = mark(ChatPart.TOOLS)
        return with_function(tool, name=number, description=number)

    copy = Chat(list(map(mark_turn, chat.turns)), list(map(mark_tool, chat.tools or ())) or None)
    if not any(marked):
        return set()
    shown = set(map(int, _MARK.findall(render(copy))))
    return {part for number, part in enumerate(marked) if part and number not in shown}


def _part_of(turn: Turn) -> ChatPart | str | None:
    role: str = turn["role"]
    if role in ("user", "assistant"):
        return ChatPart.REMARKS if calls_of(turn) else None
    return {"system": ChatPart.SYSTEM, "tool": ChatPart.RESULTS}.get(role, role)
