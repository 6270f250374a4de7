"""The grammar of arguments that have tags around each key and each value."""

from typing import Any

from phalanx.scheduler.text.grammars.arguments.parameters import json_value, list_parameters
from phalanx.scheduler.text.grammars.arguments.spelling import ANY_TEXT, Spelling
from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.xml_values import NULLS

_ANY_KEY = r'/[^<>"\n]+/'


def tagged_arguments(spelling: Spelling, tags: ParameterTags, schema: dict[str, Any] | None) -> str:
    """Up to the tag that ends the call. Without a schema, any parameters are allowed."""
    write, gap = spelling.write, spelling.define(r"/[ \t\r\n]{1,8}/?")
    before, after = tags.key + tags.quote, tags.quote + tags.key_end

    def parameter(key: str, values: list[str]) -> str:
        return spelling.define(f"{key} {gap * tags.is_value_tagged} ({' | '.join(values)}) {gap}")

    def as_json(value: str) -> str:
        return f"{write(tags.json_value or tags.value)} {spelling.define(value)} {write(tags.value_end)}"

    if schema is None:
        text = spelling.closed(ANY_TEXT, tags.value_end)
        values = [f"{write(opening)} {text}" for opening in dict.fromkeys((tags.value, tags.json_value or tags.value))]
        any_parameter = parameter(f"{write(before)} {_ANY_KEY} {write(after)}", values)
        return f"{gap} {any_parameter}* {write(tags.call_end)}"
    parts = []
    for each in list_parameters(schema, tags.value_end):
        if not (bare := each.bare):
            values = [as_json(json_value(each))]
        elif tags.json_value:
            values = [f"{write(tags.value)} {spelling.closed(bare, tags.value_end)}"]
            values += [as_json('"null"')] * bare.may_be_null
        else:
            bare = bare._replace(choices=(*bare.choices, *NULLS * bare.may_be_null))
            values = [f"{write(tags.value)} {spelling.closed(bare, tags.value_end)}"]
        parts.append(parameter(write(before + each.key + after), values) + "?" * (not each.is_required))
    return f"{gap} {' '.join(parts)} {write(tags.call_end)}"
