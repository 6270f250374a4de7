"""Kimi K2: a block of calls, each with a header such as functions.add:0, and then JSON.

The header is the call's id, and its number counts on through the conversation. The template writes an earlier call's id
in place of its name, so any other id would hide from the model which tool it had called.
"""

import re
from collections.abc import Iterable
from typing import Any

from phalanx.scheduler.text.replies.reader import CallIds, ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_of, function_of
from phalanx.scheduler.text.tools.syntax.format import NUMBER, ToolCallLayout, ToolFormat, read_blocks

_OPEN, _CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_PREFIX = "functions."
_HEADER = re.compile(r"(.+):([0-9]{1,9})")


def _call(reader: ReplyReader) -> Reading[bool]:
    if not (yield from reader.take(_CALL)):
        return False
    header = ((yield from reader.word(_ARGUMENTS, _END)) or "").strip()
    if not (yield from reader.take(_ARGUMENTS)):
        return False
    name, call_id = (numbered[1], header) if (numbered := _HEADER.fullmatch(header)) else (header, "")
    if not (yield from reader.json_call(name.removeprefix(_PREFIX), call_id)):
        return False
    return bool((yield from reader.take(_END)) or not (yield from reader.peek()))


def _number(call_id: Any, unused: int) -> tuple[int, int]:
    """A call's number, which is its id's if that is a header, and the lowest number above all so far."""
    number = int(numbered[2]) if (numbered := _HEADER.fullmatch(str(call_id))) else unused
    return number, max(number, unused) + 1


def _call_ids(earlier: Iterable[str]) -> CallIds:
    unused = 0
    for call_id in earlier:
        _, unused = _number(call_id, unused)
    return lambda name, index: f"{_PREFIX}{name}:{unused + index}"


def _headers_as_ids(chat: Chat) -> Chat:
    """Clients reuse ids or send none, so a result belongs to the first unanswered call with its id."""
    turns, unused, unanswered = list[Turn](), 0, dict[Any, list[str]]()
    for turn in chat.turns:
        if calls_of(turn):
            calls, unanswered = [], {}
            for call in calls_of(turn):
                number, unused = _number(call.get("id"), unused)
                calls.append({**call, "id": (header := f"{_PREFIX}{function_of(call)['name']}:{number}")})
                unanswered.setdefault(call.get("id") or "", []).append(header)
            turn = {**turn, "tool_calls": calls}
        elif turn["role"] == "tool" and (headers := unanswered.get(turn.get("tool_call_id") or "")):
            turn = {**turn, "tool_call_id": headers.pop(0)}
        turns.append(turn)
    return chat._replace(turns=turns)


FORMAT = ToolFormat(
    sign=_OPEN,
    markers=(_OPEN, _CLOSE, _CALL, _ARGUMENTS, _END),
    read=lambda reader: read_blocks(reader, _OPEN, _CALL, _CLOSE, lambda: _call(reader)),
    layout=ToolCallLayout((_CALL, f"{_PREFIX}NAME:", NUMBER, _ARGUMENTS), (_END,), "", (_OPEN,), (_CLOSE,)),
    prepare=_headers_as_ids,
    call_ids=_call_ids,
)
