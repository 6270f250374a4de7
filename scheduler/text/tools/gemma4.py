"""Gemma 4: each call is the tool's name and an object, between two tags."""

from collections.abc import Mapping
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import (
    THOUGHT_KEYS,
    Chat,
    Turn,
    calls_of,
    function_of,
    join_texts,
    with_function,
)
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat, read_name, read_tagged
from phalanx.scheduler.text.tools.syntax.gemma_values import QUOTE, read_value, write_key, write_value

_OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"


def _call(reader: ReplyReader) -> Reading[bool]:
    yield from reader.take(_OPEN)
    reader.may_name_tool = True
    has_name = yield from reader.take("call:")
    name = (yield from read_name(reader, "gemma")) if has_name else ""
    reader.may_name_tool = False
    if not ((yield from reader.sees("{")) and reader.begin(name) and (yield from read_value(reader))):
        return False
    reader.end_expected(is_whole=True)
    return bool((yield from reader.take(_CLOSE)) or not (yield from reader.peek()))


def _quote_keys(chat: Chat) -> Chat:
    """The template writes every key bare, even one with a colon. A model copies its earlier calls."""

    def quoted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {write_key(key): quoted(item) for key, item in value.items()}
        return list(map(quoted, value)) if isinstance(value, list | tuple) else value

    def rewrite(turn: Turn) -> Turn:
        calls = [with_function(c, arguments=quoted(function_of(c).get("arguments", {}))) for c in calls_of(turn)]
        return {**turn, "tool_calls": calls} if calls else turn

    return chat._replace(turns=list(map(rewrite, chat.turns)))


def _remarks_as_thought(chat: Chat) -> Chat:
    """The template puts the text beside calls after their results, ends the turn there, and opens none for the reply.

    So in the task that is under way, that text joins the thought, which the template writes before the calls.
    """
    start = max((index for index, turn in enumerate(chat.turns) if turn["role"] == "user"), default=-1) + 1

    def rewrite(turn: Turn) -> Turn:
        if not (calls_of(turn) and turn["content"]):
            return turn
        thought = join_texts(next(filter(None, map(turn.get, THOUGHT_KEYS)), None), turn["content"])
        return {**turn, **dict.fromkeys(THOUGHT_KEYS, thought), "content": ""}

    is_under_way = chat.turns[-1]["role"] == "tool"
    return chat._replace(turns=[*chat.turns[:start], *map(rewrite, chat.turns[start:])]) if is_under_way else chat


FORMAT = ToolFormat(
    sign=_OPEN,
    markers=(_OPEN, _CLOSE, QUOTE),
    read=lambda reader: read_tagged(reader, (_OPEN,), lambda _: reader.attempt(_call(reader))),
    layout=ToolCallLayout((_OPEN, "call:NAME"), (_CLOSE,), "", syntax="gemma"),
    prepare=_quote_keys,
    write_arguments=lambda arguments: arguments if isinstance(arguments, str) else write_value(arguments),
)
WITH_THOUGHT = FORMAT._replace(sign="reasoning_content", prepare=lambda chat: _remarks_as_thought(_quote_keys(chat)))
