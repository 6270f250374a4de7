"""What each field of a request takes, in a person's words.

Protobuf's own complaints name neither, and it takes some wrong values in silence, such as a dict for a list.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from phalanx.errors import InvalidRequestError
from phalanx.protos import inference_pb2 as pb

Rule = tuple[str, Callable[[Any], bool]]


def _is_integer(value: Any, bits: int = 32) -> bool:
    return hasattr(value, "__index__") and _is_number(value) and -(1 << bits - 1) <= value < 1 << bits - 1


def _is_number(value: Any) -> bool:
    """numpy's count too."""
    is_scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0) and not isinstance(value, bool)
    return is_scalar and not (isinstance(value, int) and abs(value) > sys.float_info.max)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping) and all(map(holds, value))


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "DESCRIPTOR")


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_is_integer, value)) and all(map(_is_number, value.values()))


def _is_tool_choice(value: Any) -> bool:
    function = value.get("function") if isinstance(value, Mapping) else None
    return _is_text(function.get("name") if isinstance(function, Mapping) else value)


BOOLEAN: Rule = "true or false", lambda value: isinstance(value, bool) or (_is_number(value) and value in (0, 1))
_TEXT: Rule = "a string", _is_text
_JSON: Rule = "an object, or its JSON as a string", lambda value: isinstance(value, str | Mapping)
_OBJECTS: Rule = "a list of objects", lambda value: _is_list(value, _is_object)
_TOKEN_IDS: Rule = "a list of token ids", lambda value: _is_list(value, _is_integer)
_SCALARS: dict[int, Rule] = {
    FieldDescriptor.CPPTYPE_INT32: ("an integer of at most 32 bits", _is_integer),
    FieldDescriptor.CPPTYPE_INT64: ("a signed 64-bit integer", lambda value: _is_integer(value, 64)),
    FieldDescriptor.CPPTYPE_FLOAT: ("a number", _is_number),
    FieldDescriptor.CPPTYPE_BOOL: BOOLEAN,
    FieldDescriptor.CPPTYPE_STRING: _TEXT,
}
RULES: dict[str, Rule] = {
    **{
        field.name: _SCALARS[field.cpp_type]
        for message in (pb.GenerateRequest, pb.SamplingParams, pb.ChatOptions, pb.ChatMessage, pb.Tool, pb.ToolCall)
        for field in message.DESCRIPTOR.fields
        if field.cpp_type in _SCALARS and isinstance(getattr(message(), field.name), int | float | str)
    },
    **dict.fromkeys(("token_ids", "stop_token_ids", "resume_token_ids", "allowed_token_ids"), _TOKEN_IDS),
    **dict.fromkeys(("bad_words", "allowed_tools"), ("a list of strings", lambda value: _is_list(value, _is_text))),
    **dict.fromkeys(("json_schema", "template_variables", "parameters", "arguments"), _JSON),
    **dict.fromkeys(("messages", "tools", "tool_calls"), _OBJECTS),
    "content": ("a string or a list of parts", lambda value: isinstance(value, str | list | tuple)),
    "function": ("an object", lambda value: isinstance(value, Mapping)),
    "stop": ("a string or a list of strings", lambda value: _is_text(value) or _is_list(value, _is_text)),
    "choice": ("a list of strings", lambda value: isinstance(value, pb.Choice) or _is_list(value, _is_text)),
    "logit_bias": ("a map from token ids to numbers", _is_bias),
    "tool_choice": ("auto, required, none, or an object with function.name", _is_tool_choice),
}


def check_type(called: str, value: Any, rule: Rule | None) -> None:
    """`called` is the caller's own name for the field. None leaves it unset, and an iterator can be read only once."""
    if value is None or rule is None or isinstance(value, Iterator):
        return
    takes, holds = rule
    if not holds(value):
        shown = f"the string {value!r:.80}" if isinstance(value, str) else f"{value!r:.80}"
        raise InvalidRequestError(f"{called} is {shown}; it must be {takes}.")
    if rule is _OBJECTS:
        for index, item in enumerate(value):
            check_types(item if isinstance(item, Mapping) else {}, f"{called}[{index}].")
    elif rule is RULES["function"]:
        check_types(value, f"{called}.")


def check_types(fields: Mapping[str, Any], prefix: str = "") -> None:
    """Passes over names that it does not know."""
    for name, value in fields.items():
        check_type(f"{prefix}{name}", value, RULES.get(name))
