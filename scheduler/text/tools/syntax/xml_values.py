"""The values of the formats with tags, which are bare text. Only a tool's schema says what type each one has."""

import ast
import contextlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from phalanx.scheduler.text.replies.reader import decode_json, encode_json

VALUE_END = "\n</parameter>"
NULLS = ("null", "None")
CONSTANTS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_LONGEST_PYTHON = 1 << 18
"""Python's parser holds the event loop while it reads."""
_MAX_MEMBERS = 256
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


class BareText(NamedTuple):
    """The values of a strict tool's parameter, if its strings can be written without quotes."""

    choices: tuple[str, ...] = ()
    lengths: tuple[tuple[int, int | None], ...] = ()
    """Besides the choices, it may be any text whose length is in one of these ranges."""
    may_be_null: bool = False


def resolve(schema: Any, root: Any) -> Any:
    """What a schema that is nothing but a local $ref points to. Any other schema is returned as it is."""
    for _ in range(8):
        if not (isinstance(reference := _at(schema, "$ref"), str) and reference.startswith("#")):
            break
        if schema.keys() - ANNOTATIONS - {"$ref", "$defs", "definitions", "$schema"}:
            break
        schema = follow(reference, root)
    return schema


def follow(reference: str, root: Any) -> Any:
    """What the JSON pointer of a local $ref points to, or None."""
    for name in unquote(reference).split("/")[1:]:
        root = _at(root, name.replace("~1", "/").replace("~0", "~"))
    return root


def parameters_of(tool: Any) -> Mapping[str, Any]:
    """The schema of each parameter, by name."""
    listed = _at(resolve(tool, tool), "properties")
    return listed if isinstance(listed, Mapping) else {}


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a value may have. Empty if the schema does not say."""
    found = set[str]()
    for member in _members(schema, root):
        if not (names := _own_types(member)):
            return set()
        found |= names
    return {"number" if name == "integer" else name for name in found}


def bare_text(schema: Any, root: Any, end: str) -> BareText | None:
    """None if the value has to be JSON, as a string with a pattern does: only JSON's grammar can enforce that.

    `end` is the tag that closes the value.
    """
    choices, lengths, may_be_null = list[str](), list[tuple[int, int | None]](), False
    for member in _members(schema, root):
        types, listed = _own_types(member), _listed(member)
        if not types or types - {"string", "null"}:
            return None
        rules = member.keys() - ANNOTATIONS - {"type"}
        if listed is not None and rules in ({"enum"}, {"const"}):
            choices += [value for value in listed if isinstance(value, str) and "string" in types]
            may_be_null |= "null" in types and None in listed
        elif rules <= {"minLength", "maxLength"} and all(type(member[rule]) is int for rule in rules):
            lengths += [(member.get("minLength", 0), member.get("maxLength"))] * ("string" in types)
            may_be_null |= "null" in types
        else:
            return None
    if not (choices or lengths) or any(end in f"\n{choice}" for choice in choices):
        return None
    return BareText(tuple(choices), tuple(lengths), may_be_null)


def to_json(text: str, types: set[str]) -> str:
    """Models write JSON or Python, as their templates do. What is neither stays a string."""
    for read in (decode_json, _read_python):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = read(text)
            if "string" not in types or _TYPE_NAMES[type(value)] in types - {"string"}:
                return encode_json(value)
    return encode_json(text)


def _read_python(text: str) -> Any:
    if (text := text.strip()) in CONSTANTS:
        return CONSTANTS[text]
    if not text.startswith(("[", "{")) or len(text) > _LONGEST_PYTHON:
        raise ValueError("It is no list or dict.")
    # An escape such as \d would print a warning.
    with warnings.catch_warnings(action="ignore"):
        return _literal(ast.parse(text, mode="eval").body)


def _literal(node: ast.expr | None) -> Any:
    """Like ast.literal_eval, but only for what JSON can hold, and with JSON's true, false and null too."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return {_literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
    raise ValueError("It is not a literal.")


def _members(schema: Any, root: Any) -> list[Any]:
    """The alternatives of a union, or else the schema alone. Bounded, since $refs can make a cycle."""
    members, waiting = list[Any](), [schema]
    for _ in range(_MAX_MEMBERS):
        if not waiting:
            return members
        member = resolve(waiting.pop(), root)
        union = _at(member, "anyOf") or _at(member, "oneOf")
        if isinstance(union, list) and len(member.keys() - ANNOTATIONS) == 1:
            waiting += union[:_MAX_MEMBERS]
        else:
            members.append(member)
    return [True]


def _own_types(schema: Any) -> set[str]:
    if declared := _at(schema, "type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    if isinstance(union := _at(schema, "anyOf") or _at(schema, "oneOf"), list):
        return {str(_at(member, "type")) for member in union}
    return {_TYPE_NAMES.get(type(value), "") for value in _listed(schema) or ()}


def _listed(schema: Any) -> list[Any] | None:
    if isinstance(schema, Mapping) and "const" in schema:
        return [schema["const"]]
    return values if isinstance(values := _at(schema, "enum"), list) else None


def _at(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None
