# ruff: noqa: RUF001
"""DeepSeek-V3, R1 and V3.1: a block of calls, each with a name and JSON. Before V3.1, the JSON is in a code fence.

Their templates have no place for the tools, so those are declared in the system message.
"""

import json
from collections.abc import Callable

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import (
    Chat,
    arguments_text,
    calls_of,
    function_of,
    tell_system,
    with_function,
)
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_blocks

_OPEN, _CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FENCE = "```"
_FENCED = ToolCallLayout(
    (_CALL, "function", _SEPARATOR, f"NAME\n{_FENCE}json\n"), (f"\n{_FENCE}", _END), "\n", (_OPEN,), (_CLOSE,)
)
_BARE = ToolCallLayout((_CALL, "NAME", _SEPARATOR), (_END,), "", (_OPEN,), (_CLOSE,))
_RULES = """Where:

- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
"""
"""In the words that V3.1 was trained on."""


def _call(reader: ReplyReader, is_fenced: bool) -> Reading[bool]:
    if not (yield from reader.take(_CALL)):
        return False
    name = yield from reader.word(_SEPARATOR, _END)
    if not (yield from reader.take(_SEPARATOR)):
        return False
    if is_fenced:
        reader.may_name_tool = True
        name = yield from reader.word(_FENCE, _END)
        has_fence = yield from reader.take(f"{_FENCE}json")
        reader.may_name_tool = False
        if not has_fence:
            return False
    if not (yield from reader.json_call(name and name.strip())):
        return False
    yield from reader.take(_FENCE)
    return bool((yield from reader.take(_END)) or not (yield from reader.peek()))


def _write(layout: ToolCallLayout, name: str, arguments: str) -> str:
    return "".join(("".join(layout.before).replace("NAME", name), arguments, *layout.after))


def _declare(layout: ToolCallLayout) -> Callable[[Chat], Chat]:
    example = f"{_OPEN}{_write(layout, 'tool_call_name', 'tool_call_arguments')}{{additional_tool_calls}}{_CLOSE}"
    chaining = (
        "put a line break between them" if layout.separator else "chain them directly without separators or spaces"
    )

    def declare(chat: Chat) -> Chat:
        listed = "".join(
            f"\n### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
            f"Parameters: {json.dumps(tool.get('parameters', {}), ensure_ascii=False)}\n"
            for tool in map(function_of, chat.tools or ())
        )
        text = (
            f"## Tools\nYou have access to the following tools:\n{listed}\n"
            f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\n"
            f"{_RULES}- For multiple tool calls, {chaining}\n"
        )
        return Chat(tell_system(text, chat.turns), None)

    return declare


def _later_calls_in_content(chat: Chat) -> Chat:
    """The first templates open only a conversation's first block of calls, and drop the text before any other."""
    turns = list(chat.turns)
    for index in [index for index, turn in enumerate(turns) if calls_of(turn)][1:]:
        turn = turns[index]
        calls = "\n".join(_write(_FENCED, function_of(call)["name"], arguments_text(call)) for call in calls_of(turn))
        turns[index] = {"role": turn["role"], "content": f"{turn['content']}{_OPEN}{calls}{_CLOSE}"}
    return chat._replace(turns=turns)


def _complete_tools(chat: Chat) -> Chat:
    """vLLM's template for V3.1 does declare the tools, and needs a description and parameters for each."""
    tools = [
        with_function(tool, **{"description": "", "parameters": {}, **function_of(tool)}) for tool in chat.tools or ()
    ]
    return chat._replace(tools=tools or None)


def _format(sign: str, layout: ToolCallLayout) -> ToolFormat:
    return ToolFormat(
        sign=sign,
        markers=(_OPEN, _CLOSE, _CALL, _SEPARATOR, _END),
        read=lambda reader: read_blocks(reader, _OPEN, _CALL, _CLOSE, lambda: _call(reader, layout is _FENCED)),
        layout=layout,
        declare=_declare(layout),
    )


V3 = _format(f"['type'] + '{_SEPARATOR}'", _FENCED)._replace(other_signs=(f"function{_SEPARATOR}",))
V31 = _format(_SEPARATOR, _BARE)._replace(prepare=_complete_tools)
ONE_BLOCK = V3._replace(sign="{%- set ns.is_tool = false -%}{%- for tool in", prepare=_later_calls_in_content)
