"""Other ways to put a conversation to a template. Each keeps all of its text, and changes no message in place."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Turn = Mapping[str, Any]

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


class Chat(NamedTuple):
    """In the shapes that transformers takes."""

    turns: Sequence[Turn]
    tools: Sequence[Any] | None


def calls_of(turn: Turn) -> Sequence[Mapping[str, Any]]:
    return turn.get("tool_calls") or ()


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a call or a tool, which a caller of `LLM` may give with or without the wrapper."""
    function: Mapping[str, Any] = call.get("function", call)
    return function


def with_function(call: Mapping[str, Any], **fields: Any) -> Mapping[str, Any]:
    return {**call, "function": {**call["function"], **fields}} if "function" in call else {**call, **fields}


def developer_as_system(chat: Chat) -> Chat:
    return chat._replace(turns=[{**t, "role": "system"} if t["role"] == "developer" else t for t in chat.turns])


def short_ids(chat: Chat) -> Chat:
    """Mistral's templates insist on nine letters or digits. A hash keeps a call and its result together."""

    def shorten(holder: Turn, key: str) -> Turn:
        if not (given := holder.get(key)) or _SHORT_ID.fullmatch(given):
            return holder
        return {**holder, key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    turns = [{**t, "tool_calls": [shorten(c, "id") for c in calls_of(t)]} if calls_of(t) else t for t in chat.turns]
    return chat._replace(turns=[shorten(turn, "tool_call_id") for turn in turns])


def remarks_apart(chat: Chat) -> Chat:
    """The text that comes with calls gets a turn of its own."""
    turns: list[Turn] = []
    for turn in chat.turns:
        if calls_of(turn) and turn["content"]:
            turns += [{"role": turn["role"], "content": turn["content"]}, {**turn, "content": ""}]
        else:
            turns.append(turn)
    return chat._replace(turns=turns)


def calls_as_text(chat: Chat) -> Chat:
    """Calls are written as forced ones are, and the user gives their results."""
    turns: list[Turn] = []
    names: dict[Any, str] = {}
    for from_outside, run in itertools.groupby(chat.turns, lambda turn: turn["role"] in ("user", "tool")):
        group = list(run)
        if from_outside and any(turn["role"] == "tool" for turn in group):
            # In one turn, because templates may want the user and the assistant to alternate.
            turns.append({"role": "user", "content": _join(*(_reported(turn, names) for turn in group))})
            continue
        for turn in group:
            names |= {call.get("id"): function_of(call)["name"] for call in calls_of(turn)}
            written = "; ".join(map(_call_text, calls_of(turn)))
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            turns.append(rest | {"content": _join(turn["content"], written)})
    return chat._replace(turns=turns)


def one_system(chat: Chat) -> Chat:
    """All system messages become the first message."""
    text, others = _split_system(chat)
    return chat._replace(turns=[{"role": "system", "content": text}, *others]) if text else chat


def system_as_text(chat: Chat) -> Chat:
    text, others = _split_system(chat)
    return chat._replace(turns=_tell_first(text, others))


def tools_as_text(chat: Chat) -> Chat:
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in chat.tools or ())
    return Chat(_tell_first(f"You can call these tools:\n{listed}", chat.turns), None)


def _split_system(chat: Chat) -> tuple[str, list[Turn]]:
    text = _join(*(turn["content"] for turn in chat.turns if turn["role"] == "system"))
    return text, [turn for turn in chat.turns if turn["role"] != "system"]


def _tell_first(text: str, turns: Sequence[Turn]) -> list[Turn]:
    """Puts text at the start of the user's first message."""
    for index, turn in enumerate(turns):
        if turn["role"] == "user":
            return [*turns[:index], {**turn, "content": _join(text, turn["content"])}, *turns[index + 1 :]]
    start = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*turns[:start], {"role": "user", "content": text}, *turns[start:]]


def _reported(turn: Turn, names: Mapping[Any, str]) -> str:
    if turn["role"] != "tool":
        return str(turn["content"])
    return f"Result of {turn.get('name') or names.get(turn.get('tool_call_id'), 'the call')}: {turn['content']}"


def _call_text(call: Mapping[str, Any]) -> str:
    arguments = function_of(call).get("arguments", {})
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'{{"name": {json.dumps(function_of(call)["name"])}, "arguments": {written}}}'


def _join(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
