"""The type that each field of a request takes, as a pydantic schema and in words for the error message.

Protobuf's own errors name neither the field nor the type, and it takes some wrong values in silence, such as a dict
for a list. The schemas are pydantic_core's, because all of pydantic is far slower to import.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as cs

from phalanx.errors import InvalidRequestError
from phalanx.protos import inference_pb2 as pb

Rule = tuple[str, SchemaValidator]


def _rule(takes: str, *schemas: CoreSchema) -> Rule:
    return takes, SchemaValidator(cs.union_schema(list(schemas)))


def _or_numpy(schema: CoreSchema) -> CoreSchema:
    """A strict schema refuses "3" for 3, but also numpy's numbers, so those are converted first."""
    return cs.no_info_before_validator_function(lambda v: v.tolist() if hasattr(v, "tolist") else v, schema)


def _integer(bits: int) -> CoreSchema:
    return _or_numpy(cs.int_schema(strict=True, ge=-(1 << bits - 1), le=(1 << bits - 1) - 1))


def _with_key(name: str, schema: CoreSchema) -> CoreSchema:
    return cs.typed_dict_schema({name: cs.typed_dict_field(schema)})


_NUMBER, _STRING = _or_numpy(cs.float_schema(strict=True)), cs.is_instance_schema(str)
_STRINGS = cs.list_schema(_STRING, fail_fast=True)
_OBJECTS = _rule("a list of objects", cs.list_schema(cs.is_instance_schema((Mapping, Message)), fail_fast=True))
BOOLEAN = _rule("true or false", _or_numpy(cs.bool_schema(strict=True)), cs.chain_schema([_NUMBER, cs.bool_schema()]))
_SCALARS = {
    FieldDescriptor.CPPTYPE_INT32: _rule("an integer of at most 32 bits", _integer(32)),
    FieldDescriptor.CPPTYPE_INT64: _rule("a signed 64-bit integer", _integer(64)),
    FieldDescriptor.CPPTYPE_FLOAT: _rule("a number", _NUMBER),
    FieldDescriptor.CPPTYPE_BOOL: BOOLEAN,
    FieldDescriptor.CPPTYPE_STRING: _rule("a string", _STRING),
}
_REPEATED = {
    FieldDescriptor.CPPTYPE_INT32: _rule("a list of token ids", cs.list_schema(_integer(32), fail_fast=True)),
    FieldDescriptor.CPPTYPE_STRING: _rule("a list of strings", _STRINGS),
}
_MESSAGES = (
    *(pb.EmbedRequest, pb.ScoreRequest, pb.RerankRequest, pb.PoolingParams),
    *(pb.LoadAdapterRequest, pb.UpdateWeightsRequest, pb.SleepRequest, pb.WakeUpRequest),
    *(pb.GenerateRequest, pb.SamplingParams, pb.ChatOptions, pb.ChatMessage, pb.Tool, pb.ToolCall),
)
RULES: dict[str, Rule] = {
    **{
        field.name: (_SCALARS if isinstance(getattr(message(), field.name), float | int | str) else _REPEATED)[kind]
        for message in _MESSAGES
        for field in message.DESCRIPTOR.fields
        if (kind := field.cpp_type) in _SCALARS
    },
    **dict.fromkeys(
        ("json_schema", "template_variables", "parameters", "arguments"),
        _rule("an object, or its JSON as a string", _STRING, cs.dict_schema()),
    ),
    **dict.fromkeys(("messages", "tools", "tool_calls"), _OBJECTS),
    "content": _rule("a string or a list of parts", cs.is_instance_schema((str, list, tuple))),
    "function": _rule("an object", cs.dict_schema()),
    "stop": _rule("a string or a list of strings", _STRING, _STRINGS),
    "choice": _rule("a list of strings", cs.is_instance_schema(pb.Choice), _STRINGS),
    "logit_bias": _rule("a map from token ids to numbers", cs.dict_schema(_integer(32), _NUMBER)),
    "tool_choice": _rule(
        "auto, required, none, or an object with function.name",
        _STRING,
        _with_key("function", _with_key("name", _STRING)),
    ),
}


def check_type(called: str, value: Any, rule: Rule | None) -> None:
    """`called` is the caller's name for the field. None means unset, and checking an iterator would use it up."""
    if value is None or rule is None or isinstance(value, Iterator):
        return
    takes, validator = rule
    if not validator.isinstance_python(value):
        shown = f"the string {value!r:.80}" if isinstance(value, str) else f"{value!r:.80}"
        raise InvalidRequestError(f"{called} is {shown}; it must be {takes}.")
    if rule is _OBJECTS:
        for index, item in enumerate(value):
            check_types(item if isinstance(item, Mapping) else {}, f"{called}[{index}].")
    elif rule is RULES["function"]:
        check_types(value, f"{called}.")


def check_types(fields: Mapping[str, Any], prefix: str = "") -> None:
    """Skips names that have no rule."""
    for name, value in fields.items():
        check_type(f"{prefix}{name}", value, RULES.get(name))
