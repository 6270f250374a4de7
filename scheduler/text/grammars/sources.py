"""Each kind of constraint as a grammar that llguidance can compile, and its complaints in plain words."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance import LLMatcher

from phalanx.scheduler.text.grammars.arguments import arguments_source, marked_arguments
from phalanx.scheduler.text.grammars.arguments.spelling import Spelling, literal
from phalanx.scheduler.text.grammars.schemas import adapt
from phalanx.scheduler.text.tools.syntax.format import NUMBER

_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given the choice, a model can fill all of its output with white space."""

_REASONS = {
    "NoExtension": "no text can match it; look for a rule or $ref that leads only to itself, or rules that conflict",
    '"propertyNames"': "its propertyNames is too complex; give just an enum, a pattern, or minLength and maxLength",
    "lexer error: too many": "it is too complex; shorten its repetitions, or use fewer of them",
    "grammar.symbols.len()": "it has too many properties or rules; split it up",
    "maximum recursion": "it is nested too deeply, or has a $ref that leads only to itself",
}


def source(kind: Any, text: str, special_ids: Mapping[str, int]) -> str:
    match kind:
        case "json_schema":
            schema = json.loads(text)
            if not (schema is True or isinstance(schema, dict)):
                raise ValueError("it must be a JSON object")
            return LLMatcher.grammar_from_json_schema(json.dumps({} if schema is True else adapt(schema)), _JSON_STYLE)
        case "choice":
            if not (choices := json.loads(text)):
                raise ValueError("it has no choices")
            # As one terminal they make a trie. As rules, each would be tried at every step.
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))
        case "tools":
            return _calls(special_ids, **json.loads(text))
        case "arguments":
            return arguments_source(special_ids, **json.loads(text))
    return llguidance.grammar_from(kind, text)


def explain(error: BaseException) -> str:
    said = str(error).partition("<backtrace>")[0].replace("<non-verbose/>", "") or type(error).__name__
    return next((reason for sign, reason in _REASONS.items() if sign in said.partition("\n")[0]), said)


def _calls(
    special_ids: Mapping[str, int],
    schemas: Mapping[str, Any],
    single: bool,
    before: list[str],
    after: list[str],
    separator: str,
    opening: list[str],
    closing: list[str],
    lead: str,
    arguments: str,
    syntax: str | list[Any] | None,
) -> str:
    """From a `Layout`. Each schema is a grammar of its own, so that its $refs keep their meaning."""
    spelling, marked = marked_arguments(special_ids, syntax, None) if syntax else (Spelling(special_ids, ()), "")

    def write_one(text: str, name: str) -> str:
        if text in special_ids:
            return f"<[{special_ids[text]}]>"
        return "/[0-9]{1,9}/" if text == NUMBER else spelling.write(text.replace("NAME", name))

    def write(texts: list[str], name: str = "") -> str:
        return " ".join(write_one(text, name) for text in texts if text)

    more = "" if single else f"({write([separator])} call)*"
    rules = [
        f"start: {f'({write([lead])})?' if lead else ''} {write(opening)} call {more} {write(closing)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
    ]
    for index, (name, parameters) in enumerate(schemas.items()):
        schema = {"type": "object", **adapt(parameters), "x-guidance": _JSON_STYLE}
        rules.append(f"call_{index}: {write(before, name)} {marked or f'arguments_{index}'} {write(after)}")
        if not marked:
            rules.append(
                f"arguments_{index}" + (f"[lazy]: /{arguments}/" if arguments else f": %json {json.dumps(schema)}")
            )
    return "\n".join([*rules, *spelling.rules])
