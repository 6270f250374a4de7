"""A tool's parameters, and as much of each schema as llguidance can enforce."""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher

from phalanx.scheduler.text.grammars.arguments.spelling import literal
from phalanx.scheduler.text.grammars.schemas import adapt
from phalanx.scheduler.text.tools.syntax.xml_values import (
    VALUE_END,
    BareText,
    bare_text,
    parameters_of,
    resolve,
    types_of,
)

_OPTIONS = {"lenient": True, "whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Some models write a space after a comma or a colon, and some do not."""


class ToolParameter(NamedTuple):
    key: str
    is_required: bool
    bare: BareText | None
    types: set[str]
    root: dict[str, Any]
    """The tool's schema, adapted."""


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what llguidance refuses: first such patterns, then such parameters' schemas, and then everything."""
    whole: dict[str, Any] = {**adapt(schema), "type": "object"}
    if _compiles(whole):
        return whole
    whole = dict(_without_bad_patterns(whole))
    if _compiles(whole):
        return whole
    if isinstance(listed := whole.get("properties"), dict):
        whole["properties"] = {key: own if _compiles(_alone(own, whole)) else {} for key, own in listed.items()}
    return whole if _compiles(whole) else {"type": "object"}


def list_parameters(schema: dict[str, Any], value_end: str = VALUE_END) -> list[ToolParameter]:
    """For a format that writes each parameter itself. They come in the schema's order, as they do in JSON."""
    top, listed = resolve(schema, schema), parameters_of(schema)
    if not isinstance(top, dict) or not (listed or top.get("additionalProperties") is False or "properties" in top):
        raise ValueError("in this model's format, a schema must list its parameters under properties")
    required = names if isinstance(names := top.get("required"), list) else []
    root = adapt(schema)
    return [
        ToolParameter(key, key in required, bare_text(own, schema, value_end), types_of(own, schema), root)
        for key, own in {**listed, **{key: {} for key in required if key not in listed}}.items()
        if own is not False
    ]


def json_value(parameter: ToolParameter) -> str:
    """Also True, False and None, each if the schema allows it, since templates write these as Python does."""
    value = _enforceable_part(parameters_of(parameter.root).get(parameter.key, {}), parameter.root)
    constants = [
        literal(str(constant))
        for constant, kind in ((True, "boolean"), (False, "boolean"), (None, "null"))
        if (kind in parameter.types or not parameter.types) and _compiles({**value, "const": constant})
    ]
    return " | ".join([as_json(value), *constants])


def part_as_json(schema: Any, root: dict[str, Any]) -> str:
    return as_json(_enforceable_part(schema, root))


def _enforceable_part(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    value: dict[str, Any] = _without_bad_patterns(_alone(schema, root))
    return value if _compiles(value) else {}


def _alone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A part of a schema, as a schema of its own in which its $refs keep their meaning."""
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    return {"allOf": [_moved(schema)], "$defs": {"root": _moved({k: v for k, v in root.items() if k != "$id"})}}


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: value if key in ("const", "enum") else _moved(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def _without_bad_patterns(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_bad_patterns(item) for item in node]
    if not isinstance(node, dict):
        return node
    is_bad = isinstance(pattern := node.get("pattern"), str) and not _compiles({"type": "string", "pattern": pattern})
    return {
        key: value if key in ("const", "enum") else _without_bad_patterns(value)
        for key, value in node.items()
        if not (is_bad and key == "pattern")
    }


def _compiles(schema: dict[str, Any]) -> bool:
    has_error, _ = LLMatcher.validate_grammar_with_warnings(f"start: {as_json(schema)}")
    return not has_error


def as_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _OPTIONS})}"
