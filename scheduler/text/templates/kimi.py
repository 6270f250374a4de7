"""What Moonshot's tokenizer code does to the tools before Kimi's template sees them.

It sorts every key. Since K2.5 it also declares the tools in TypeScript, in a layout of its own.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_SIGN, _VARIABLE = "tool_declare", "tools_ts_str"
_STEP = "  "
_DEEPEST = 16 * len(_STEP)
"""Each line of a description is indented, so a deeper schema could make a small request a huge prompt."""
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_UNIONS = {"integer": "number", "object": "{}", "array": "Array<any>"}
_IN_UNIONS |= {name: name for name in ("string", "number", "boolean", "null")}
_ENUM_TYPES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}


def tool_variables(template: str, tools: Sequence[Any] | None) -> dict[str, Any]:
    """The template's variables that hold the tools. For any template but Kimi's, that is `tools` as it is."""
    if not (tools and _SIGN in template):
        return {"tools": tools}
    tools = _sorted(list(tools))
    return {"tools": tools} | ({_VARIABLE: declare_tools(tools)} if _VARIABLE in template else {})


def declare_tools(tools: Sequence[Any]) -> str:
    """Empty if a schema has no form in this layout. The template then writes all of the tools as JSON."""
    try:
        declared = [_Declaration().write(tool["function"]) for tool in tools]
    except (AttributeError, KeyError, TypeError, ValueError):
        return ""
    return "\n".join(["# Tools\n\n## functions\nnamespace functions {", *declared, "}\n"])


class _Declaration:
    """Of one function, with an interface for each of its schema's $defs."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def write(self, function: Mapping[str, Any]) -> str:
        schema, parts = function.get("parameters") or {}, []
        parameters = self._object(schema, "")
        if self._is_recursive:
            fields = self._fields(schema, _STEP, required_first=False)
            parameters, parts = "parameters", [f"interface parameters {_braced(fields, '')}"]
        for name, own in list(self._definitions.items()):
            parts.append(f"{_comment(own.get('description'), '')}interface {name} {self._type(own, '')}")
        parts.append(f"{_comment(function.get('description'), '')}type {function['name']} = (_: {parameters}) => any;")
        return "\n".join(parts)

    def _type(self, schema: Any, indent: str) -> str:
        if len(indent) > _DEEPEST:
            raise ValueError("A schema is nested too deeply.")
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(member, indent) for member in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        if isinstance(kind := schema["type"], list):
            return " | ".join(_IN_UNIONS[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return "number" if kind == "integer" else str(kind)
        items, inner = schema.get("items") or {}, indent + _STEP
        if notes := _notes(items, inner):
            return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        fields = self._fields(schema, inner := indent + _STEP, required_first=True)
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _fields(self, owner: Mapping[str, Any], indent: str, required_first: bool) -> list[str]:
        listed, required = owner.get("properties", {}), set(owner.get("required", ()))
        names = sorted(listed, key=lambda name: (required_first and name not in required, name))
        return [self._field(name + "?" * (name not in required), listed[name], indent) for name in names]

    def _field(self, label: str, schema: Any, indent: str) -> str:
        notes = _notes(schema, indent)
        if isinstance(schema, Mapping) and (default := schema.get("default")) is not None:
            written = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += f"{indent}// Default: {written}\n"
        return f"{notes}{indent}{label}: {self._type(schema, indent)}"

    def _reference(self, pointer: str) -> str:
        if pointer == "#":
            self._is_recursive = True
            return "parameters"
        if not pointer.startswith("#/$defs/") or (name := pointer.rpartition("/")[2]) not in self._definitions:
            raise ValueError(f"{pointer} names no interface.")
        return name


def _enum(schema: Mapping[str, Any]) -> str:
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    if len(kinds) != 1 and not (len(kinds) == 2 and "null" in kinds):
        raise ValueError("An enum has several types.")
    wanted = _ENUM_TYPES.get(next((str(kind) for kind in kinds if kind != "null"), ""), object)
    if not all(value is None or isinstance(value, wanted) for value in schema["enum"]):
        raise ValueError("An enum has a value of another type.")
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def _notes(schema: Any, indent: str) -> str:
    """The comments above a value: its description, and then its limits."""
    if isinstance(schema, bool):
        return ""
    is_plain = schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(str(schema.get("type")), ()) if is_plain and key in schema]
    return _comment(schema.get("description"), indent) + (f"{indent}// {', '.join(limits)}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _braced(fields: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
