"""Rewrites what schema generators produce into the keywords that llguidance has.

A rewritten schema never allows a value that the original forbids. What cannot be rewritten is left for llguidance to
refuse.
"""

import functools
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from phalanx.scheduler.text.tools.syntax.xml_values import ANNOTATIONS, follow

_DATA = {"const", "enum", "default", "examples", "required", "discriminator", "x-guidance"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_VERSIONED_UUIDS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
"""pydantic's own formats, which it checks when it reads the reply."""
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"^([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)$"
_KEY_FORMATS = {"date": _DATE, "uuid": _UUID % "[1-8]", **_VERSIONED_UUIDS}

# llguidance has no look-ahead. These are how Zod's e-mail pattern and pydantic's decimal pattern begin.
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)"
_DOTS_BETWEEN_WORDS = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*"
_DECIMAL = "^(?!^[-+.]*$)"


def adapt(schema: Any) -> Any:
    return _adapt(schema, schema)


def _adapt(node: Any, root: Any) -> Any:
    if isinstance(node, list):
        return [_adapt(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("not") in ({}, True) and node is not root:
        return False
    schema: dict[str, Any] = {}
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            schema[key] = {name: _adapt(member, root) for name, member in value.items()}
        else:
            schema[key] = value if key in _DATA else _adapt(value, root)
    _adapt_string(schema)
    _adapt_union(schema)
    if "propertyNames" in schema and (keys := _keys(node["propertyNames"], root)) is not None:
        del schema["propertyNames"]
        if keys:
            schema["allOf"] = [*schema.get("allOf", ()), {**keys, "additionalProperties": False}]
    return schema


def _adapt_string(schema: dict[str, Any]) -> None:
    if isinstance(name := schema.get("format"), str) and not _is_enforced(name):
        del schema["format"]
        if name in _VERSIONED_UUIDS and not schema.keys() & {"pattern", "enum", "const"}:
            schema["pattern"] = _VERSIONED_UUIDS[name]
    if isinstance(pattern := schema.get("pattern"), str) and pattern.startswith(_NO_STRAY_DOTS):
        schema["pattern"] = _DOTS_BETWEEN_WORDS + pattern.removeprefix(_NO_STRAY_DOTS)


def _adapt_union(schema: dict[str, Any]) -> None:
    match schema:
        # A tag with a default is not required, and without it the members overlap.
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}} if tag not in schema.get("required", ()):
            schema["oneOf"] = [{"allOf": [member, {"required": [tag]}]} for member in schema["oneOf"]]
        case {"anyOf": [{"type": "number"} as number, {"pattern": str(text)}, *rest]} if text.startswith(_DECIMAL):
            schema["anyOf"] = [number, *rest]


def _keys(names: Any, root: Any) -> dict[str, Any] | None:
    """The keywords that list the keys which `propertyNames` allows. Empty if it allows all, and None if none can."""
    if names is True or names is False:
        return {} if names else {"properties": {}}
    if not isinstance(names, dict) or names.get("type", "string") not in ("string", "integer"):
        return None
    rules = {key: value for key, value in names.items() if key not in ANNOTATIONS and key != "type"}
    if (name := rules.get("format")) in _KEY_FORMATS:
        rules.setdefault("pattern", _KEY_FORMATS[name])
    if isinstance(name, str) and ("pattern" in rules or not _is_enforced(name)):
        del rules["format"]
    match rules:
        case {"$ref": str(reference), **rest} if not rest:
            return _keys(follow(reference, root), root) if unquote(reference).split("/")[0] == "#" else None
        case {"const": str(key), **rest} if not rest:
            return {"properties": {key: True}}
        # The members of an IntEnum are numbers, and as keys they are written in quotes.
        case {"enum": list(listed), **rest} if not rest:
            return {"properties": {str(key): True for key in listed if type(key) in (str, int)}}
        case {"pattern": str(pattern), **rest} if not rest:
            return {"patternProperties": {pattern: True}}
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        return {"patternProperties": {f"^(?s:.){{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": True}}
    return None if rules else {}


@functools.lru_cache(64)
def _is_enforced(name: str) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", "format": name}))
