"""The grammar of a strict tool's arguments, from the place in a call at which the tool's name is known.

A coding agent sends many tools, and one keyword that llguidance lacks must not fail its whole session. So a schema is
enforced as far as it can be, and never refused. Each grammar ends with any text, because one token can close the
arguments and go on past them.
"""

import json
from typing import Any

from llguidance import LLMatcher

from phalanx.scheduler.text.grammars.schemas import adapt
from phalanx.scheduler.text.tools.xml_values import NULLS, VALUE_END, BareText, bare_text, parameters_of, resolve

_OPTIONS = {"lenient": True, "whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Some models write a space after a comma or a colon, and some do not."""
_SPACE = r"[ \t\r\n]{0,32}"
_ANY = "/(?s:.*)/"
_PLAIN_KEYWORDS = {"type", "title", "description", "default"}
_BEFORE_JSON = {"object": _SPACE, "field": f'{_SPACE},{_SPACE}"(arguments|parameters)"{_SPACE}:{_SPACE}'}


def arguments_source(syntax: str, schema: dict[str, Any]) -> str:
    """`Expected` says what each syntax is."""
    if syntax == "name":
        return f'start: /{_SPACE}"name"/ {_ANY}'
    if syntax == "xml":
        return _xml(schema)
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


def _xml(schema: dict[str, Any]) -> str:
    """Parameters come in the schema's order, as they do in JSON."""
    top, listed = resolve(schema, schema), parameters_of(schema)
    if not isinstance(top, dict) or not (listed or top.get("additionalProperties") is False or "properties" in top):
        raise ValueError("in the XML format, a schema must list its parameters under properties")
    required = names if isinstance(names := top.get("required"), list) else []
    root, parts, rules = adapt(schema), [], []
    for index, (key, own) in enumerate({**listed, **{key: {} for key in required if key not in listed}}.items()):
        if own is False:
            continue
        parts.append(f"parameter_{index}{'' if key in required else '?'}")
        opening = f"parameter_{index}: {literal(f'<parameter={key}>')}"
        if bare := bare_text(own, schema):
            rules += [f"{opening} VALUE_{index} gap", f"VALUE_{index}: {_bare(bare)}"]
            continue
        value = _without_bad_patterns(_alone(parameters_of(root).get(key, {}), root))
        # Qwen3.5's template writes a boolean as Python does.
        is_boolean = isinstance(own, dict) and own.get("type") == "boolean" and own.keys() <= _PLAIN_KEYWORDS
        written = '"true" | "false" | "True" | "False"' if is_boolean else _json(value if _compiles(value) else {})
        rules += [f'{opening} "\\n" value_{index} {literal(VALUE_END)} gap', f"value_{index}: {written}"]
    return "\n".join([f'start: gap {" ".join(parts)} "</function>" {_ANY}', "gap: /[ \\t\\r\\n]{1,8}/?", *rules])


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
