"""gpt-oss's Harmony: a reply is several messages, each with a channel, and a call is one addressed to a function.

OpenAI's own parser downloads a vocabulary as it starts, and raises on a header that a model gets wrong. The tests hold
this one to it.
"""

import re

from phalanx.scheduler.text.replies.reader import Parser, ReplyReader, read_text
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_of, function_of, with_function
from phalanx.scheduler.text.tools.syntax.format import ToolFormat

CALL = "<|call|>"
_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ENDS = "<|end|>", "<|return|>", CALL
_RECIPIENT = re.compile(r"to=([^\s<]+)")


def read_messages(
    reader: ReplyReader, separates: bool, read_answer: Parser = read_text, is_within: bool = False
) -> Reading[None]:
    """Unless it `separates`, thought stays in the text. With `is_within`, the reply begins inside a thought."""
    reader.leave_answer()
    while is_within or (yield from reader.peek()):
        header: list[str] = [f"{_CHANNEL}analysis"] if is_within else []
        has_header = not is_within and (yield from reader.sees(_START, _CHANNEL, " to="))
        if has_header and (yield from reader.until(header.append, _MESSAGE)):
            reader.at += len(_MESSAGE)
        channel, recipient = "".join(header).partition(_CHANNEL)[2], _RECIPIENT.search("".join(header))
        is_analysis = channel.startswith("analysis")
        is_thought = is_analysis and separates
        sink = reader.think if is_thought else reader.say
        if not is_thought:
            reader.enter_answer()
        if recipient and not (yield from reader.attempt(reader.json_call(recipient[1].removeprefix("functions.")))):
            sink(f"{recipient[0]} ")
        elif not (recipient or is_analysis) and read_answer is not read_text:
            return (yield from read_answer(reader))
        if is_thought and not recipient:
            end = yield from reader.read_thought(*_ENDS, _START, is_begun=is_within)
        else:
            end = yield from reader.until(sink, *_ENDS, _START)
        reader.at, is_within = reader.at + len(end) * (end != _START), False
        reader.leave_answer()
        if (yield from reader.peek()) and is_analysis:
            sink("\n\n")


def _calls_apart(chat: Chat) -> Chat:
    """Its template shows only a message's first call, and takes each result for that of the last call shown."""
    results = {turn["tool_call_id"]: turn for turn in chat.turns if "tool_call_id" in turn}
    turns, moved = list[Turn](), set[int]()
    for turn in chat.turns:
        if len(calls_of(turn)) < 2 and id(turn) not in moved:
            turns.append(turn)
        for index, call in enumerate(calls_of(turn) if len(calls_of(turn)) > 1 else ()):
            turns.append({**({"role": turn["role"], "content": ""} if index else turn), "tool_calls": [call]})
            if result := results.pop(call.get("id"), None):
                turns.append(result)
                moved.add(id(result))
    return chat._replace(turns=turns)


def _prepare(chat: Chat) -> Chat:
    """Its template takes text or thought beside a call, and not both. It needs a description of every tool."""

    def merge(turn: Turn) -> Turn:
        has_both = calls_of(turn) and turn["content"] and turn.get("thinking")
        return {**turn, "content": "", "thinking": f"{turn['thinking']}\n\n{turn['content']}"} if has_both else turn

    tools = [with_function(tool, description=function_of(tool).get("description", "")) for tool in chat.tools or ()]
    return _calls_apart(Chat(list(map(merge, chat.turns)), tools or None))


FORMAT = ToolFormat(
    sign=f"{_CHANNEL}analysis",
    markers=(_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS),
    read=lambda reader: read_messages(reader, separates=False),
    layout=None,
    prepare=_prepare,
)
