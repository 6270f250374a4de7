"""The grammar of a strict tool's arguments, from the place in a call at which the tool's name is known.

A coding agent sends many tools, and one keyword that llguidance lacks must not fail its whole session. So a schema is
enforced as far as it can be, and never refused. Each grammar ends with any text, because one token can close the
arguments and go on past them.
"""

from collections.abc import Mapping
from typing import Any

from phalanx.scheduler.text.grammars.arguments.gemma import gemma_arguments
from phalanx.scheduler.text.grammars.arguments.parameters import as_json, enforceable, json_value, list_parameters
from phalanx.scheduler.text.grammars.arguments.spelling import Spelling, literal
from phalanx.scheduler.text.grammars.arguments.tagged import tagged_arguments
from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.gemma_values import QUOTE
from phalanx.scheduler.text.tools.syntax.xml_values import NULLS, VALUE_END, BareText

_SPACE = r"[ \t\r\n]{0,32}"
_ANY = "/(?s:.*)/"
_MORE_NAME = r"/[A-Za-z0-9_.:\/-]/"
_BEFORE_JSON = {"object": _SPACE, "field": f'{_SPACE},{_SPACE}"(arguments|parameters)"{_SPACE}:{_SPACE}'}


def arguments_source(special_ids: Mapping[str, int], syntax: str | list[Any], schema: dict[str, Any]) -> str:
    """`Expected` says what each syntax is. `ParameterTags` come as a list."""
    if isinstance(syntax, list) or syntax == "gemma":
        spelling, arguments = marked_arguments(special_ids, syntax, schema)
        follows_name = syntax == "gemma" or ParameterTags(*syntax).follows_name
        return "\n".join([f"start: ({f'{_MORE_NAME} | ' * follows_name}{arguments}) {_ANY}", *spelling.rules])
    if syntax == "name":
        return f'start: /{_SPACE}"name"/ {_ANY}'
    if syntax == "xml":
        return _xml(schema)
    if syntax == "python":
        return _python(schema)
    return f"start: /{_BEFORE_JSON[syntax]}/ arguments {_ANY}\narguments: {as_json(enforceable(schema))}"


def marked_arguments(
    special_ids: Mapping[str, int], syntax: str | list[Any], schema: dict[str, Any] | None
) -> tuple[Spelling, str]:
    """For a syntax that may have special tokens among the arguments: its rules, and the name of the first."""
    if isinstance(syntax, list):
        spelling = Spelling(special_ids, (tags := ParameterTags(*syntax)).markers)
        return spelling, spelling.define(tagged_arguments(spelling, tags, schema))
    spelling = Spelling(special_ids, [QUOTE])
    return spelling, spelling.define(gemma_arguments(spelling, schema))


def _xml(schema: dict[str, Any]) -> str:
    parts, rules = [], []
    for index, parameter in enumerate(list_parameters(schema)):
        parts.append(f"parameter_{index}{'' if parameter.is_required else '?'}")
        opening = f"parameter_{index}: {literal(f'<parameter={parameter.key}>')}"
        if parameter.bare:
            rules += [f"{opening} VALUE_{index} gap", f"VALUE_{index}: {_bare(parameter.bare)}"]
        else:
            rules.append(f'{opening} "\\n" value_{index} {literal(VALUE_END)} gap')
            rules.append(f"value_{index}: {json_value(parameter)}")
    return "\n".join([f'start: gap {" ".join(parts)} "</function>" {_ANY}', "gap: /[ \\t\\r\\n]{1,8}/?", *rules])


def _python(schema: dict[str, Any]) -> str:
    """Any parameter up to the first required one may come first. `after_N` is all that may follow parameter N."""
    parameters, firsts, rules, is_optional = list_parameters(schema), [], [], True
    for index, parameter in enumerate(parameters):
        after = f"after_{index}" if index + 1 < len(parameters) else ""
        firsts += [f"parameter_{index} {after}"] * is_optional
        is_optional = is_optional and not parameter.is_required
        rules.append(f"parameter_{index}: {literal(f'{parameter.key}=')} value_{index}")
        rules.append(f"value_{index}: {' | '.join([json_value(parameter), *_single_quoted(parameter.bare)])}")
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
