"""The grammar of a strict tool's arguments, from the place in a call at which the tool's name is known.

A coding agent sends many tools, and one keyword that llguidance lacks must not fail its whole session. So a schema is
enforced as far as it can be, and never refused. Each grammar ends with any text, because one token can close the
arguments and go on past them.
"""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher

from phalanx.scheduler.text.grammars.schemas import adapt
from phalanx.scheduler.text.tools.xml_values import (
    NULLS,
    VALUE_END,
    BareText,
    bare_text,
    parameters_of,
    resolve,
    types_of,
)

_OPTIONS = {"lenient": True, "whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Some models write a space after a comma or a colon, and some do not."""
_SPACE = r"[ \t\r\n]{0,32}"
_ANY = "/(?s:.*)/"
_MORE_NAME = r"/[A-Za-z0-9_.:\/-]/"
_BEFORE_JSON = {"object": _SPACE, "field": f'{_SPACE},{_SPACE}"(arguments|parameters)"{_SPACE}:{_SPACE}'}


class _Parameter(NamedTuple):
    key: str
    is_required: bool
    bare: BareText | None
    types: set[str]
    root: dict[str, Any]
    """The tool's schema, adapted."""


def arguments_source(syntax: str, schema: dict[str, Any]) -> str:
    """`Expected` says what each syntax is."""
    if syntax == "name":
        return f'start: /{_SPACE}"name"/ {_ANY}'
    if syntax == "xml":
        return _xml(schema)
    if syntax == "python":
        return _python(schema)
    return f"start: /{_BEFORE_JSON[syntax]}/ arguments {_ANY}\narguments: {_json(_enforceable(schema))}"


def _enforceable(schema: dict[str, Any]) -> dict[str, Any]:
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


def _parameters(schema: dict[str, Any]) -> list[_Parameter]:
    """For a format that writes each parameter itself. They come in the schema's order, as they do in JSON."""
    top, listed = resolve(schema, schema), parameters_of(schema)
    if not isinstance(top, dict) or not (listed or top.get("additionalProperties") is False or "properties" in top):
        raise ValueError("in this model's format, a schema must list its parameters under properties")
    required = names if isinstance(names := top.get("required"), list) else []
    root = adapt(schema)
    return [
        _Parameter(key, key in required, bare_text(own, schema), types_of(own, schema), root)
        for key, own in {**listed, **{key: {} for key in required if key not in listed}}.items()
        if own is not False
    ]


def _json_value(parameter: _Parameter) -> str:
    """Also True, False and None, each if the schema allows it, since templates write these as Python does."""
    value = _without_bad_patterns(_alone(parameters_of(parameter.root).get(parameter.key, {}), parameter.root))
    value = value if _compiles(value) else {}
    constants = [
        literal(str(constant))
        for constant, kind in ((True, "boolean"), (False, "boolean"), (None, "null"))
        if (kind in parameter.types or not parameter.types) and _compiles({**value, "const": constant})
    ]
    return " | ".join([_json(value), *constants])


def _xml(schema: dict[str, Any]) -> str:
    parts, rules = [], []
    for index, parameter in enumerate(_parameters(schema)):
        parts.append(f"parameter_{index}{'' if parameter.is_required else '?'}")
        opening = f"parameter_{index}: {literal(f'<parameter={parameter.key}>')}"
        if parameter.bare:
            rules += [f"{opening} VALUE_{index} gap", f"VALUE_{index}: {_bare(parameter.bare)}"]
        else:
            rules.append(f'{opening} "\\n" value_{index} {literal(VALUE_END)} gap')
            rules.append(f"value_{index}: {_json_value(parameter)}")
    return "\n".join([f'start: gap {" ".join(parts)} "</function>" {_ANY}', "gap: /[ \\t\\r\\n]{1,8}/?", *rules])


def _python(schema: dict[str, Any]) -> str:
    """Any parameter up to the first required one may come first. `after_N` is all that may follow parameter N."""
    parameters, firsts, rules, is_optional = _parameters(schema), [], [], True
    for index, parameter in enumerate(parameters):
        after = f"after_{index}" if index + 1 < len(parameters) else ""
        firsts += [f"parameter_{index} {after}"] * is_optional
        is_optional = is_optional and not parameter.is_required
        rules.append(f"parameter_{index}: {literal(f'{parameter.key}=')} value_{index}")
        rules.append(f"value_{index}: {' | '.join([_json_value(parameter), *_single_quoted(parameter.bare)])}")
        if index:
            rules.append(f"after_{index - 1}: (/, ?/ parameter_{index}){'' if parameter.is_required else '?'} {after}")
    arguments = f"({' | '.join(firsts)}){'?' * is_optional}" if firsts else ""
    return "\n".join([f'start: ({_MORE_NAME} | "(" {arguments} ")") {_ANY}', *rules])


def _single_quoted(bare: BareText | None) -> list[str]:
    if not bare:
        return []
    lengths = (f"{{{least},{'' if most is None else most}}}" for least, most in bare.lengths)
    choices = (literal(written) for written in map(repr, bare.choices) if written.startswith("'"))
    return [*choices, *(rf"""/'([^'\\]|\\[\\'"nrt]){length}'/""" for length in lengths)]


def _bare(bare: BareText) -> str:
    """A value with the line break before it and the closing tag after it, which it must not have inside."""
    fixed = [literal(f"\n{choice}{VALUE_END}") for choice in (*bare.choices, *NULLS * bare.may_be_null)]
    unclosed = r"~/(?s:.*)\n<\/parameter>(?s:.*)/"
    for least, most in bare.lengths:
        fixed.append(rf"((/\n(?s:.){{{least},{'' if most is None else most}}}/ & {unclosed}) {literal(VALUE_END)})")
        fixed += [literal(VALUE_END)] * (least == 0)
    return " | ".join(fixed)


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
    has_error, _ = LLMatcher.validate_grammar_with_warnings(f"start: {_json(schema)}")
    return not has_error


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _OPTIONS})}"


def literal(text: str) -> str:
    """The text as a terminal of a Lark grammar."""
    return json.dumps(text, ensure_ascii=False)
