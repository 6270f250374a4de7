"""Granite 3: a JSON list of calls after a tag, which the model may misspell or, at the start of a reply, leave out."""

import json

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_of, function_of
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_tagged
from phalanx.scheduler.text.tools.syntax.json_calls import read_list

_TAGS = "<|tool_call|>", "<tool_call>"


def _calls(reader: ReplyReader) -> Reading[bool]:
    return read_list(reader, lambda: reader.take_tag(*_TAGS))


def _read(reader: ReplyReader) -> Reading[None]:
    yield from _calls(reader)
    yield from read_tagged(reader, _TAGS, _calls)


def _in_content(turn: Turn) -> Turn:
    """Its template shows nothing of a message but its role and its content."""
    if not calls_of(turn):
        return {**turn, "role": "tool_response"} if turn["role"] == "tool" else turn
    calls = [{key: function_of(call).get(key, {}) for key in ("name", "arguments")} for call in calls_of(turn)]
    return {"role": turn["role"], "content": turn["content"] + _TAGS[0] + json.dumps(calls, ensure_ascii=False)}


FORMAT = ToolFormat(
    sign=_TAGS[0],
    markers=_TAGS,
    read=_read,
    layout=ToolCallLayout(separator=", ", opening=(_TAGS[0], "["), closing=("]",)),
    rewrite=lambda chat: Chat(list(map(_in_content, chat.turns)), chat.tools),
)
