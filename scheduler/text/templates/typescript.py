"""Tools as the TypeScript declarations that gpt-oss was trained on.

The layout, odd spacing included, is that of OpenAI's Harmony library, and the tests compare the two.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

_SIMPLE_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def declare_functions(functions: Iterable[Mapping[str, Any]]) -> str:
    lines = ["namespace functions {\n"]
    for function in functions:
        described = str(function.get("description") or "").replace("\r\n", "\n")
        lines += [f"// {line}" for line in described.removesuffix("\n").split("\n") if described]
        parameters = f"_: {_type(schema, '')}" if (schema := function.get("parameters")) else ""
        lines.append(f"type {function['name']} = ({parameters}) => any;\n")
    return "\n".join([*lines, "} // namespace functions"])


def _type(schema: Any, indent: str) -> str:
    if (members := _get(schema, "oneOf", list)) is not None:
        return "".join(
            f"\n{indent} | {_member(member, indent, _get(member, 'description', str), quotes_enums=True)}"
            for member in members
        )
    if names := _strings(_get(schema, "type", list)):
        return " | ".join("number" if name == "integer" else name for name in names)
    kind = _get(schema, "type", str)
    if kind == "object":
        required, properties = set(_strings(_get(schema, "required", list))), _get(schema, "properties", Mapping) or {}
        fields = "".join(_field(name + "?" * (name not in required), own, indent) for name, own in properties.items())
        return f"{_comments(indent, _get(schema, 'description', str))}{{\n{fields}{indent}}}"
    if kind == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string" and (choices := _strings(_get(schema, "enum", list))):
        return " | ".join(f'"{choice}"' for choice in choices)
    return _SIMPLE_TYPES.get(kind, "any")


def _field(name: str, schema: Any, indent: str) -> str:
    title, description, default = _get(schema, "title", str), _get(schema, "description", str), _default(schema)
    heading = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    listed = _get(schema, "examples", list)
    examples = _comments(indent, "Examples:", *(f'- "{example}"' for example in _strings(listed))) if listed else ""
    if (members := _get(schema, "oneOf", list)) is None:
        declared = f"{indent}{name}: {_nullable(schema, indent + '    ')},{f' // {default}' if default else ''}\n"
        return heading + _comments(indent, description) + examples + declared
    remarks = [_get(member, "description", str) for member in members]
    above = None if remarks[:1] == [description] else description
    lines = [heading, examples, _comments(indent, above, default), f"{indent}{name}:\n"]
    for index, (member, remark) in enumerate(zip(members, remarks, strict=True)):
        is_shown = remark != description and (index > 0 or above is None)
        lines.append(f"{indent} | {_member(member, indent, remark if is_shown else None)}\n")
    return "".join([*lines, f"{indent},\n"])


def _member(schema: Any, indent: str, description: str | None, quotes_enums: bool = False) -> str:
    """One alternative of a oneOf."""
    remarks = [remark for remark in (description, _default(schema, quotes_enums)) if remark is not None]
    return _nullable(schema, indent + "   ") + (f" // {' '.join(remarks)}" if remarks else "")


def _nullable(schema: Any, indent: str) -> str:
    written = _type(schema, indent)
    return f"{written} | null" if _get(schema, "nullable", bool) and "null" not in written else written


def _default(schema: Any, quotes_enums: bool = False) -> str | None:
    if not isinstance(schema, Mapping) or "default" not in schema:
        return None
    value, is_enum = schema["default"], bool(_get(schema, "enum", list))
    if not isinstance(value, str) or (is_enum and quotes_enums):
        return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _comments(indent: str, *texts: str | None) -> str:
    return "".join(f"{indent}// {text}\n" for text in texts if text is not None)


def _get(schema: Any, key: str, kind: type) -> Any:
    """None unless the schema has a value of that kind. A caller's schema can have any shape."""
    value = schema.get(key) if isinstance(schema, Mapping) else None
    return value if isinstance(value, kind) else None


def _strings(values: list[Any] | None) -> list[str]:
    return [value for value in values or () if isinstance(value, str)]
