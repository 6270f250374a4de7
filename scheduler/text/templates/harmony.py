"""Conversations in gpt-oss's format, Harmony, as OpenAI's library of that name writes them.

The published chat template differs from the library: it quotes a tool's result as a JSON string, drops late developer
messages and all but the first call of a turn, and fails on some schemas. So the template writes only the system
message, where its variables go. The library itself is not used, because it downloads a vocabulary as it starts.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from phalanx.scheduler.text.templates.rewrites import Chat, Turn, arguments_text, calls_of, function_of, join_texts
from phalanx.scheduler.text.templates.typescript import declare_functions

_END = "<|end|>"
_INSTRUCTING = ("system", "developer")
_PROBE_TURN = {"role": "user", "content": "73915"}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": ""}}


def system_message(template: str, has_tools: bool, render: Callable[[Chat], str]) -> str | None:
    """None unless the template is Harmony's. One that adds text of its own to a plain chat is left to do so."""
    if "<|start|>developer<|message|>" not in template:
        return None
    system, _, rest = render(Chat([_PROBE_TURN], None)).partition(_END)
    if not (system.startswith("<|start|>system<|message|>") and rest.startswith("<|start|>user<|message|>73915")):
        return None
    return (render(Chat([_PROBE_TURN], [_PROBE_TOOL])).partition(_END)[0] if has_tools else system) + _END


def write_turns(chat: Chat, add_generation_prompt: bool, continue_final_message: bool) -> str:
    """All that follows the system message."""
    first = next((i for i, turn in enumerate(chat.turns) if turn["role"] not in _INSTRUCTING), len(chat.turns))
    opening = _developer(join_texts(*(turn["content"] for turn in chat.turns[:first])), chat.tools)
    text = opening + "".join(_messages(chat.turns[first:], ends_prompt=not add_generation_prompt))
    if continue_final_message:
        return text[: text.rfind("<|")]
    return text + "<|start|>assistant" * add_generation_prompt


def _messages(turns: Sequence[Turn], ends_prompt: bool) -> Iterator[str]:
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and not calls_of(turn)]
    last_answer, name = max(answers, default=-1), None
    results = _pair_results(turns)
    moved = set(results.values())
    for index, turn in enumerate(turns):
        role, content, is_last = turn["role"], turn["content"], ends_prompt and index == len(turns) - 1
        if role in _INSTRUCTING:
            yield _developer(content, None)
        elif role == "user":
            yield _message("user", "", content)
        elif role == "tool" and index not in moved:
            if not (author := turn.get("name") or name):
                raise ValueError("a tool's result follows no call.")
            yield _result(author, content)
        elif role == "assistant":
            # Harmony drops the thought that led to an answer, and keeps that of a task still in progress.
            if turn.get("thinking") and (index > last_answer or is_last):
                yield _message("assistant", "analysis", turn["thinking"])
            if not calls_of(turn):
                yield _message("assistant", "final", content, "<|return|>" if is_last else _END)
            elif content:
                yield _message("assistant", "commentary", content)
            # Harmony has no ids, so each result goes right after its call.
            for place, call in enumerate(calls_of(turn)):
                name = function_of(call)["name"]
                yield _message(f"assistant to=functions.{name}", "commentary json", arguments_text(call), "<|call|>")
                if (index, place) in results:
                    yield _result(name, turns[results[index, place]]["content"])
        elif role != "tool":
            raise ValueError(f"Harmony has no role {role!r}; use system, developer, user, assistant or tool.")


def _pair_results(turns: Sequence[Turn]) -> dict[tuple[int, int], int]:
    """From a call's turn and its place there, to the turn of its result. Clients reuse ids, so the latest call wins."""
    unanswered: dict[Any, tuple[int, int]] = {}
    pairs = {}
    for index, turn in enumerate(turns):
        unanswered |= {call["id"]: (index, place) for place, call in enumerate(calls_of(turn)) if call.get("id")}
        if turn["role"] == "tool" and (call := unanswered.pop(turn.get("tool_call_id"), None)):
            pairs[call] = index
    return pairs


def _developer(instructions: str, tools: Sequence[Any] | None) -> str:
    sections = ["# Instructions", instructions] if instructions else []
    sections += ["# Tools", "## functions", declare_functions(map(function_of, tools))] if tools else []
    return _message("developer", "", "\n\n".join(sections)) if sections else ""


def _result(name: str, content: str) -> str:
    return _message(f"functions.{name} to=assistant", "commentary", content)


def _message(author: str, channel: str, content: str, end: str = _END) -> str:
    return f"<|start|>{author}{'<|channel|>' * bool(channel)}{channel}<|message|>{content}{end}"
