"""Other ways to put a conversation to a template. Each keeps all of its text, and changes no message in place."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Turn = Mapping[str, Any]

THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking"
"""Templates have three names for a turn's thought."""
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


class Chat(NamedTuple):
    """In the shapes that transformers takes."""

    turns: Sequence[Turn]
    tools: Sequence[Any] | None


class Arguments(dict[str, Any]):
    """A call's arguments as templates take them, which remembers the JSON that they were read from."""

    text = ""


def arguments_text(call: Mapping[str, Any]) -> str:
    """As the caller wrote them, where that is known."""
    arguments = function_of(call).get("arguments", {})
    if isinstance(arguments, str):
        return arguments
    return getattr(arguments, "text", "") or json.dumps(arguments, ensure_ascii=False)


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


def arguments_as_text(chat: Chat) -> Chat:
    """DeepSeek's templates join a call's arguments to other strings."""

    def rewrite(turn: Turn) -> Turn:
        calls = [with_function(call, arguments=arguments_text(call)) for call in calls_of(turn)]
        return {**turn, "tool_calls": calls} if calls else turn

    return chat._replace(turns=list(map(rewrite, chat.turns)))


def remarks_apart(chat: Chat) -> Chat:
    """The text that comes with calls gets a turn of its own."""
    turns: list[Turn] = []
    for turn in chat.turns:
        if calls_of(turn) and turn["content"]:
            turns += [{"role": turn["role"], "content": turn["content"]}, {**turn, "content": ""}]
        else:
            turns.append(turn)
    return chat._replace(turns=turns)


def calls_in_content(chat: Chat, write: Callable[[Sequence[Mapping[str, Any]]], str]) -> Chat:
    """A turn's calls become the end of its text."""

    def rewrite(turn: Turn) -> Turn:
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": join_texts(turn["content"], write(calls_of(turn)))} if calls_of(turn) else rest

    return chat._replace(turns=list(map(rewrite, chat.turns)))


def results_as_text(chat: Chat) -> Chat:
    """The user gives the results of calls."""
    turns: list[Turn] = []
    names: dict[Any, str] = {}
    for from_outside, run in itertools.groupby(chat.turns, lambda turn: turn["role"] in ("user", "tool")):
        group = list(run)
        names |= {call.get("id"): function_of(call)["name"] for turn in group for call in calls_of(turn)}
        if from_outside and any(turn["role"] == "tool" for turn in group):
            # In one turn, because templates may want the user and the assistant to alternate.
            group = [{"role": "user", "content": join_texts(*(_reported(turn, names) for turn in group))}]
        turns += group
    return chat._replace(turns=turns)


def alternating(chat: Chat) -> Chat:
    """Turns in a row from the user or from the assistant are merged, and the user speaks first, if only emptily."""
    turns: list[Turn] = []
    for role, run in itertools.groupby(chat.turns, lambda turn: turn["role"]):
        group = list(run)
        if role == "assistant" and all(turn["role"] == "system" for turn in turns):
            turns.append({"role": "user", "content": ""})
        turns += [_merged(group)] if role in ("user", "assistant") and len(group) > 1 else group
    return chat._replace(turns=turns)


def late_system_in_place(chat: Chat) -> Chat:
    """The opening system messages become one, and each later one joins the user's turn beside it.

    Moving it to the start would change the prompt's first tokens, and so spoil the prefix cache for the whole chat.
    """
    first = next((index for index, turn in enumerate(chat.turns) if turn["role"] != "system"), len(chat.turns))
    turns = list(one_system(Chat(chat.turns[:first], None)).turns)
    for is_told, run in itertools.groupby(chat.turns[first:], lambda turn: turn["role"] in ("user", "system")):
        group = list(run)
        has_system = is_told and any(turn["role"] == "system" for turn in group)
        turns += [{**_merged(group), "role": "user"}] if has_system else group
    return chat._replace(turns=turns)


def one_system(chat: Chat) -> Chat:
    """All system messages become the first message."""
    text, others = _split_system(chat)
    return chat._replace(turns=[{"role": "system", "content": text}, *others]) if text else chat


def system_as_text(chat: Chat) -> Chat:
    """For a template that has no system role."""
    text, others = _split_system(late_system_in_place(chat))
    return chat._replace(turns=_tell_first(text, others) if text else others)


def tools_as_text(chat: Chat) -> Chat:
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in chat.tools or ())
    return Chat(_tell_first(f"You can call these tools:\n{listed}", chat.turns), None)


def tell_system(text: str, turns: Sequence[Turn]) -> list[Turn]:
    """Puts text after the opening system messages, as part of the last of them."""
    end = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    last = turns[end - 1] if end else {"role": "system", "content": ""}
    return [*turns[: max(end - 1, 0)], {**last, "content": join_texts(last["content"], text)}, *turns[end:]]


def _split_system(chat: Chat) -> tuple[str, list[Turn]]:
    text = join_texts(*(turn["content"] for turn in chat.turns if turn["role"] == "system"))
    return text, [turn for turn in chat.turns if turn["role"] != "system"]


def _tell_first(text: str, turns: Sequence[Turn]) -> list[Turn]:
    """Puts text at the start of the user's first message."""
    for index, turn in enumerate(turns):
        if turn["role"] == "user":
            return [*turns[:index], {**turn, "content": join_texts(text, turn["content"])}, *turns[index + 1 :]]
    start = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*turns[:start], {"role": "user", "content": text}, *turns[start:]]


def _reported(turn: Turn, names: Mapping[Any, str]) -> str:
    if turn["role"] != "tool":
        return str(turn["content"])
    return f"Result of {turn.get('name') or names.get(turn.get('tool_call_id'), 'the call')}: {turn['content']}"


def _merged(turns: Sequence[Turn]) -> Turn:
    merged = {key: value for turn in turns for key, value in turn.items()}
    for key in merged.keys() & {"content", *THOUGHT_KEYS}:
        merged[key] = join_texts(*(turn.get(key) for turn in turns))
    calls = [call for turn in turns for call in calls_of(turn)]
    return merged | {"tool_calls": calls} if calls else merged


def join_texts(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
