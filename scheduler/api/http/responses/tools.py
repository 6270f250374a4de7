"""The tools of /v1/responses. A model knows only functions, so each kind that the caller runs is offered as one."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import Fields, Items
from phalanx.scheduler.text import conversation
from phalanx.scheduler.text.replies.reader import decode_json, encode_json

SEARCH = "tool_search"
_INPUT = "input"
_OFFERED = ("function", "custom", "namespace")
_WITHOUT_SCHEMA = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")
"""The caller runs these, and only OpenAI's models know their arguments."""


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(Fields):
    type: str = Field("function", description="function, custom, namespace or tool_search. Hosted tools are left out.")
    name: str | None = Field(None, max_length=128)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = Field(None, description="Of a custom tool's input.")
    tools: "Items[ResponsesTool] | None" = Field(None, description="Those in a namespace.")
    execution: str | None = Field(None, description="client, for a tool_search that the caller runs.")

    @property
    def is_hosted(self) -> bool:
        """OpenAI keeps adding hosted types, so they are known by what they lack: a schema of the caller's."""
        if self.type == SEARCH:
            return self.execution != "client"
        return self.type not in (*_OFFERED, *_WITHOUT_SCHEMA) and self.parameters is None


class ToolChoice(Fields):
    type: str = Field(description="function, custom or allowed_tools.")
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[ResponsesTool] | None = Field(None, max_length=conversation.MAX_TOOLS)


class Offer(NamedTuple):
    """A function that the model sees, and what the caller knows it as."""

    function: conversation.Tool
    type: str
    name: str
    namespace: str = ""


def full_name(namespace: str | None, name: str) -> str:
    """OpenAI allows no dot in a name, so this cannot be the name of another tool."""
    return f"{namespace}.{name}" if namespace else name


def offers_of(tools: Iterable[ResponsesTool], where: str, namespace: str = "") -> Iterator[Offer]:
    for index, tool in enumerate(tools):
        place, name = f"{where}[{index}]", SEARCH if tool.type == SEARCH else tool.name
        if tool.is_hosted:
            continue
        if tool.type not in (*_OFFERED, SEARCH) or (namespace and tool.type == "namespace"):
            raise FieldError(
                f"{place}.type", f"is {tool.type!r:.40}, which is not supported; describe it as a function"
            )
        if not name:
            raise FieldError(f"{place}.name", "is missing")
        if tool.type == "namespace":
            yield from _in_namespace(tool, name, place)
        else:
            yield Offer(_function(tool, full_name(namespace, name)), tool.type, name, namespace)


def _in_namespace(tool: ResponsesTool, name: str, where: str) -> Iterator[Offer]:
    """Only the first function has the namespace's description, or a long one would be repeated a thousand times."""
    for index, offer in enumerate(offers_of(tool.tools or (), f"{where}.tools", name)):
        if tool.description and not index:
            description = f"The {name} tools: {tool.description}\n\n{offer.function.description}".rstrip()
            offer = offer._replace(function=replace(offer.function, description=description))
        yield offer


def _function(tool: ResponsesTool, name: str) -> conversation.Tool:
    if tool.type != "custom":
        return conversation.Tool(name, tool.description or "", tool.parameters or {}, bool(tool.strict))
    text: dict[str, Any] = {"type": "string", "description": "The whole input of the tool, as plain text."}
    match tool.format:
        case InputFormat(syntax="regex", definition=str(regex)):
            text["pattern"] = f"^(?:{regex})$"
        case InputFormat(syntax="lark", definition=str(grammar)):
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
    schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT], "additionalProperties": False}
    return conversation.Tool(name, tool.description or "", schema, strict="pattern" in text)


def choice_of(choice: str | ToolChoice | None, offers: Sequence[Offer], has_hosted: bool) -> dict[str, Any]:
    """The fields of a `Conversation` that say which functions the model may or must call."""
    hosted = FieldError("tool_choice", "forces a hosted tool, and this server runs none; offer a function instead")
    if not isinstance(choice, ToolChoice):
        if choice == "required" and has_hosted and not offers:
            raise hosted
        return {"tool_choice": choice or "auto"}
    if choice.type == "allowed_tools" and choice.tools:
        names = [name for tool in choice.tools if not tool.is_hosted for name in _allowed_by(tool, offers)]
        if choice.mode == "required" and not names:
            raise hosted
        return {"tool_choice": choice.mode or "auto" if names else "none", "allowed_tools": names}
    if choice.type == SEARCH and any(offer.type == SEARCH for offer in offers):
        return {"tool_name": SEARCH}
    if choice.type not in ("function", "custom", "allowed_tools"):
        raise hosted
    if choice.type == "allowed_tools" or not choice.name:
        raise FieldError("tool_choice", "names no tool")
    return {"tool_name": _resolve(full_name(choice.namespace, choice.name), offers)}


def _allowed_by(tool: ResponsesTool, offers: Sequence[Offer]) -> list[str]:
    if tool.type != "namespace":
        return [_resolve(tool.name or tool.type, offers)]
    if tool.tools:
        return [full_name(tool.name, inner.name or "") for inner in tool.tools]
    return [offer.function.name for offer in offers if offer.namespace == tool.name] or [tool.name or ""]


def _resolve(name: str, offers: Sequence[Offer]) -> str:
    """A function in a namespace may be chosen by its own name, if no other has it."""
    found = [offer.function.name for offer in offers if offer.name == name]
    return found[0] if len(found) == 1 else name


def arguments_of(custom_input: str) -> str:
    return json.dumps({_INPUT: custom_input}, ensure_ascii=False)


def input_of(arguments: str) -> str:
    """A custom tool's input, from arguments that may be cut short or have another name for it."""
    values = object_of(arguments)
    if isinstance(text := values.get(_INPUT, next(iter(values.values()), "") if len(values) < 2 else None), str):
        return text
    return arguments


def object_of(arguments: str) -> Mapping[str, Any]:
    """As much of the arguments as can be read. Models write raw line breaks in strings, which JSON forbids."""
    with contextlib.suppress(ValueError, RecursionError):
        encode_json(value := decode_json(arguments or "{}"))
        return value if isinstance(value, dict) else {}
    with contextlib.suppress(ValueError):
        value = from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
        return value if isinstance(value, dict) else {}
    return {"INVALID_JSON": arguments}
