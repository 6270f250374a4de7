"""A call's sampling options and the plan of its masks, in JSON.

The options travel under their own names, so a new option needs no change here. Unlike protobuf's strings, JSON can also
carry half of a surrogate pair, which HTTP lets into a salt or a schema.
"""

import json
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from phalanx.errors import InvalidRequestError, UnavailableError
from phalanx.formats.sampling_options import OPTIONS, Float32, Int32
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.runtime.door import MaskTerms
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import find_reasoning
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import find_format

_GATEWAY_ONLY = ("stop", "include_stop_str_in_output", "truncate_prompt_tokens")
_DEFAULTS = {name: option.default for name, option in OPTIONS.items() if name not in _GATEWAY_ONLY}
_CALLERS_CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
_CHAT_FIELDS = {
    "tool_choice": str,
    "tool_name": str,
    **dict.fromkeys(("parallel_tool_calls", "stream_tool_calls", "continue_final_message"), bool),
}
_LARGEST_FLOAT32 = 3.4028235e38


class Planned(NamedTuple):
    plan: ReplyPlan
    leaves_thought_open: bool


def write_sampling(sampling: Sampling) -> str:
    changed = {
        name: value
        for name, default in _DEFAULTS.items()
        if (value := getattr(sampling, name)) != default and (value or not isinstance(value, Collection))
    }
    return json.dumps(changed, default=lambda each: dict(each) if isinstance(each, Mapping) else sorted(each))


def read_sampling(text: str) -> dict[str, Any]:
    """Fields of `Sampling`, with the right types. `Sampling` itself checks their ranges."""
    given = _checked("The sampling options", dict, _parse(text))
    if unknown := given.keys() - OPTIONS.keys():
        # Another replica may have been upgraded already.
        raise UnavailableError(f"This replica's version of Phalanx lacks the option {min(unknown)[:100]!r}.")
    return {name: _checked(name, OPTIONS[name].kind, value) for name, value in given.items()}


def write_plan(sampling: Sampling, terms: MaskTerms, leaves_thought_open: bool, flags: ModelConfig) -> str:
    """`sampling` has been through a `ReplyPlan`. What that added is left out, since the replica plans again."""
    if sampling.unmasked_tokens is None:
        return ""
    constraint, chat = sampling.constraint, terms.chat
    is_callers = constraint and constraint.kind in _CALLERS_CONSTRAINTS
    plan: dict[str, Any] = {
        "constraint": [constraint.kind, constraint.text] if constraint and is_callers else [],
        "separates": terms.separates,
        "leaves_thought_open": leaves_thought_open,
        # The masks must agree with the gateway's reading of the reply, even if the replica has other flags.
        "parsers": [flags.tool_call_parser or "", flags.reasoning_parser],
    }
    if chat:
        tools = [[tool.name, tool.parameters, tool.strict] for tool in chat.callable_tools]
        plan["chat"] = {name: getattr(chat, name) for name in _CHAT_FIELDS} | {"tools": tools}
    return json.dumps(plan)


def read_plan(text: str, options: Mapping[str, Any], tokenizer: Tokenizer) -> Planned:
    if not text:
        return Planned(ReplyPlan(None, Sampling(**options), None, None), False)
    given, template = _checked("The plan", dict, _parse(text)), tokenizer.pretrained.chat_template
    try:
        constraint = Constraint(*pair) if (pair := _checked("constraint", Sequence[str], given["constraint"])) else None
        if constraint and (constraint.kind not in _CALLERS_CONSTRAINTS or constraint.or_calls):
            raise ValueError("no caller can set this constraint")
        tool_parser, reasoning_parser = _checked("parsers", Sequence[str], given["parsers"])
        chat = _read_chat(given["chat"]) if "chat" in given else None
        separates, is_open = (_checked(name, bool, given[name]) for name in ("separates", "leaves_thought_open"))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"The plan cannot be read: {error!r:.200}.") from None
    formats = find_format(tool_parser, template), find_reasoning(reasoning_parser, template)
    return Planned(ReplyPlan(chat, Sampling(**options, constraint=constraint), *formats, separates), is_open)


def _read_chat(given: Any) -> Conversation:
    """A plan reads only a conversation's tools and options, so its messages stay with the gateway."""
    tools = [
        Tool(_checked("tools", str, name), "", _checked("tools", dict, parameters), _checked("tools", bool, is_strict))
        for name, parameters, is_strict in given["tools"]
    ]
    options = {name: _checked(name, kind, given[name]) for name, kind in _CHAT_FIELDS.items()}
    return Conversation([Message("user", "")], tools, **options)


def _parse(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The request's settings are not JSON: {error}.") from None


def _checked(name: str, kind: Any, value: Any) -> Any:
    """A value of the wrong type or size would fail in the engine, which ends the process."""
    if type(value) is kind and kind is not float:
        return value
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is Mapping and isinstance(value, dict) and all(key.isdecimal() and len(key) < 11 for key in value):
        return {int(key): _checked(name, inner[1], each) for key, each in value.items()}
    if origin in (Sequence, Collection) and isinstance(value, list) and set(map(type, value)) <= {inner[0]}:
        return tuple(value)
    if kind in (float, Float32) and type(value) in (int, float) and abs(value) <= _LARGEST_FLOAT32:
        return float(value)
    if kind is Int32 and type(value) is int and -(2**31) <= value < 2**31:
        return value
    raise InvalidRequestError(f"{name} has a value of the wrong type or size.", name)
