"""The grammar of Gemma 4's arguments. A part of a schema that has no form here is held in JSON, which is read too."""

import json
from typing import Any

from phalanx.scheduler.text.grammars.arguments.parameters import list_parameters, part_as_json
from phalanx.scheduler.text.grammars.arguments.spelling import ANY_TEXT, Spelling
from phalanx.scheduler.text.grammars.schemas import adapt
from phalanx.scheduler.text.tools.syntax.gemma_values import BARE_KEY, QUOTE, write_key
from phalanx.scheduler.text.tools.syntax.xml_values import ANNOTATIONS, BareText, bare_text, parameters_of, resolve

_SCALAR = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}


def gemma_arguments(spelling: Spelling, schema: dict[str, Any] | None) -> str:
    """With their braces. Without a schema, any object is allowed."""
    values = _Values(spelling, adapt(schema or {}))
    if schema is None:
        return values.mapping(True)
    listed = parameters_of(values.root)
    return values.members([(each.key, listed.get(each.key, {}), each.is_required) for each in list_parameters(schema)])


class _Values:
    """Each method returns the body of a rule."""

    def __init__(self, spelling: Spelling, root: dict[str, Any]) -> None:
        self.root, self._spelling = root, spelling
        self._names: dict[str, str] = {}

    def members(self, members: list[tuple[str, Any, bool]]) -> str:
        """Takes each one's key and schema, and whether it is required. They come sorted, as the model sees them."""
        define, firsts, rest = self._spelling.define, list[str](), ""
        may_be_empty = not any(is_required for _, _, is_required in members)
        for key, schema, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            member = define(f"{self._spelling.write(f'{write_key(key)}:')} {self._rule(schema)}")
            firsts = [f"{member} {rest}", *([] if is_required else firsts)]
            rest = define(f'("," {member}){"?" * (not is_required)} {rest}')
        return f'"{{" ({" | ".join(firsts)}){"?" * may_be_empty} "}}"' if firsts else '"{" "}"'

    def mapping(self, values: Any) -> str:
        member = self._spelling.define(f'(/{BARE_KEY}/ | {self._string(ANY_TEXT)}) ":" {self._rule(values)}')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _rule(self, schema: Any) -> str:
        """Named before it is written, since a schema can refer to itself."""
        schema = resolve(schema, self.root)
        if (known := json.dumps(schema)) not in self._names:
            self._names[known] = name = f"value_{len(self._names)}"
            body = self._body(schema)
            self._spelling.rules.append(f"{name}: {body}")
        return self._names[known]

    def _body(self, schema: Any) -> str:
        keywords = schema.keys() - ANNOTATIONS - {"$defs", "definitions"} if isinstance(schema, dict) else set()
        if not keywords:
            return " | ".join([_SCALAR, self._string(ANY_TEXT), self._list({}), self.mapping(True)])
        if bare := bare_text(schema, self.root, QUOTE):
            return self._string(bare) + ' | "null"' * bare.may_be_null
        kind, union = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
        if len(keywords) == 1 and isinstance(union, list) and any(union):
            return " | ".join(self._rule(member) for member in union if member is not False)
        if isinstance(kind, list) and kind and keywords.isdisjoint(("enum", "const")):
            return " | ".join(self._rule(schema | {"type": each}) for each in kind)
        if kind == "object" and keywords <= _OF_OBJECTS:
            return self._object(schema)
        if kind == "array" and keywords <= _OF_ARRAYS and _has_plain_items(schema):
            return self._list(schema)
        return part_as_json(schema, self.root)

    def _object(self, schema: dict[str, Any]) -> str:
        listed, others = parameters_of(schema), schema.get("additionalProperties", True)
        required = names if isinstance(names := schema.get("required"), list) else []
        if not (listed or required or others is False):
            return self.mapping(others)
        members = {**dict.fromkeys(required, others), **listed}
        return self.members([(key, own, key in required) for key, own in members.items() if own is not False])

    def _list(self, schema: dict[str, Any]) -> str:
        item, least, most = self._rule(schema.get("items", True)), schema.get("minItems", 0), schema.get("maxItems")
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _string(self, bare: BareText) -> str:
        return f"{self._spelling.write(QUOTE)} {self._spelling.closed(bare, QUOTE)}"


def _has_plain_items(schema: dict[str, Any]) -> bool:
    least, most = schema.get("minItems", 0), schema.get("maxItems", 1 << 30)
    are_counts = type(least) is int and type(most) is int and 0 <= least <= most and most > 0
    return are_counts and isinstance(schema.get("items", {}), dict)
