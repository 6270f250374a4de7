"""gpt-oss's Harmony: a reply is several messages, each with a channel, and a call is one addressed to a function.

OpenAI's own parser downloads a vocabulary as it starts, and raises on a header that a model gets wrong. The tests hold
this one to it.
"""

import re

from phalanx.scheduler.text.replies.reader import Parser, Reader, read_text
from phalanx.scheduler.text.replies.scanner import Reading, Sink
from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_of, function_of, with_function
from phalanx.scheduler.text.tools.format import ToolFormat

CALL = "<|call|>"
_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ENDS = "<|end|>", "<|return|>", CALL
_RECIPIENT = re.compile(r"to=([^\s<]+)")


def read_messages(reader: Reader, think: Sink, read_answer: Parser = read_text) -> Reading[None]:
    while (yield from reader.peek()):
        header: list[str] = []
        if (yield from reader.sees(_START, _CHANNEL, " to=")) and (yield from reader.until(header.append, _MESSAGE)):
            reader.at += len(_MESSAGE)
        channel, recipient = "".join(header).partition(_CHANNEL)[2], _RECIPIENT.search("".join(header))
        sink = think if channel.startswith("analysis") else reader.say
        if recipient and not (yield from reader.attempt(_call(reader, recipient[1]))):
            sink(f"{recipient[0]} ")
        elif not recipient and sink is not think and read_answer is not read_text:
            return (yield from read_answer(reader))
        end = yield from reader.until(sink, *_ENDS, _START)
        reader.at += len(end) * (end != _START)
        if (yield from reader.peek()) and sink is think:
            think("\n\n")


def _call(reader: Reader, recipient: str) -> Reading[bool]:
    yield from reader.skip()
    if not ((yield from reader.sees("{")) and reader.begin(recipient.removeprefix("functions."))):
        return False
    return (yield from reader.json_value(reader.argue))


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
    # Unless it is set apart, thought stays in the text.
    read=lambda reader: read_messages(reader, lambda text: reader.say(text)),
    layout=None,
    prepare=_prepare,
)
