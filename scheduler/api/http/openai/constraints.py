"""The three ways in which a request can ask for structured output."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import Fields, Items
from phalanx.scheduler.sampling import JSON_OBJECT, Constraint


class JsonSchema(Fields):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class ConstraintFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        given: list[tuple[str, Any, Any]] = [
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        if outputs := self.structured_outputs:
            inner = [
                ("structured_outputs.json", "json_schema", outputs.json_schema),
                ("structured_outputs.json_object", "json_schema", JSON_OBJECT.text if outputs.json_object else None),
                ("structured_outputs.regex", "regex", outputs.regex),
                ("structured_outputs.choice", "choice", outputs.choice),
                ("structured_outputs.grammar", "grammar", outputs.grammar),
            ]
            if all(value is None for *_, value in inner):
                raise FieldError("structured_outputs", "needs one of json, json_object, regex, choice and grammar")
            given += inner
        if (wanted := self.response_format) and wanted.type != "text":
            schema = JSON_OBJECT.text if wanted.type == "json_object" else _schema(wanted)
            given.append(("response_format", "json_schema", schema))

        match [entry for entry in given if entry[2] is not None]:
            case []:
                return None
            case [(_, kind, value)]:
                return Constraint(kind, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            case several:
                names = [name for name, *_ in several]
                raise InvalidRequestError(f"The request has {' and '.join(names)}; set only one.", names[0])


def _schema(wanted: ResponseFormat) -> Any:
    if not wanted.json_schema or wanted.json_schema.json_schema is None:
        raise FieldError("response_format.json_schema.schema", "is missing")
    return wanted.json_schema.json_schema
