"""A chat, and the tools that its reply may call."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from phalanx.errors import InvalidRequestError, require
from phalanx.formats.chat_content import ImagePart, text_of
from phalanx.scheduler.text.templates.images import MARKER
from phalanx.scheduler.text.templates.rewrites import THOUGHT_KEYS, Arguments

MAX_MESSAGES, MAX_TOOLS = 65_536, 1024
_MAX_JSON = 1 << 20
_MAX_ROLE = 64
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def parse_object(text: str, name: str) -> dict[str, Any]:
    """An empty text is an empty object."""
    _check_length(text, name)
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}.", name) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object.", name)
    return value


def _check_length(text: str, name: str) -> None:
    """Parsing holds the GIL."""
    require(len(text) <= _MAX_JSON, f"The length of {name}", len(text), f"at most {_MAX_JSON:,}")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    """Whether a call's arguments must match `parameters`, even in a call that the model chooses to make."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""
    reasoning: str = ""
    images: Sequence[ImagePart] = ()
    """Each has a marker in the content."""

    @classmethod
    def of(cls, role: str, parts: Sequence[str | ImagePart], *rest: Any) -> "Message":
        images = [part for part in parts if isinstance(part, ImagePart)]
        for image in images:
            if not isinstance(image.source, str | bytes):
                raise InvalidRequestError(f"The image at {image.where} must be a URL.", image.where)
            # Some templates need system messages moved, which would put the images out of order.
            if role in ("system", "developer"):
                raise InvalidRequestError(
                    f"The image at {image.where} is in a {role} message; move it to the user's.", image.where
                )
        return replace(cls(role, text_of(parts, MARKER), *rest), images=images)


@dataclass(frozen=True)
class Conversation:
    """inference.proto's ChatOptions says what each field means."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str = ""
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    allowed_tools: Sequence[str] = ()
    stream_tool_calls: bool = False
    separate_reasoning: bool | None = None

    def __post_init__(self) -> None:
        count = len(self.messages)
        require(1 <= count <= MAX_MESSAGES, "The number of messages", count, f"from 1 to {MAX_MESSAGES:,}")
        for index, message in enumerate(self.messages):
            if not 1 <= len(role := message.role) <= _MAX_ROLE:
                raise InvalidRequestError(
                    f"messages[{index}] has the role {role[:40]!r}; use 1 to {_MAX_ROLE} characters, like user.",
                    f"messages[{index}].role",
                )
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError(
                "Set only one of add_generation_prompt and continue_final_message.", "continue_final_message"
            )
        choice = self.tool_choice
        require(choice in ("auto", "required", "none"), "tool_choice", repr(choice[:40]), "auto, required or none")
        require(len(self.tools) <= MAX_TOOLS, "The number of tools", len(self.tools), f"at most {MAX_TOOLS}")
        names = [tool.name for tool in self.tools]
        for name in names:
            rule = "1 to 128 letters, digits and characters of _.:/-"
            require(bool(_TOOL_NAME.fullmatch(name)), "A tool's name", repr(name[:140]), rule, "tools")
            require(names.count(name) == 1, "A tool's name", repr(name), "unique", "tools")
        if self.tool_name and (self.tool_name not in names or choice == "none"):
            raise InvalidRequestError(
                f"The chosen tool {self.tool_name[:140]!r} is not among those it may call.", "tool_name"
            )
        if unknown := set(self.allowed_tools).difference(names):
            raise InvalidRequestError(
                f"The allowed tool {min(unknown)[:140]!r} is not among the tools.", "allowed_tools"
            )
        if choice == "required" and not names:
            raise InvalidRequestError("tool_choice is required, and there are no tools.", "tool_choice")

    @property
    def callable_tools(self) -> list[Tool]:
        names = {self.tool_name} if self.tool_name else set(self.allowed_tools)
        return [tool for tool in self.tools if self.tool_choice != "none" and (tool.name in names or not names)]

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    @property
    def characters(self) -> int:
        """Of the messages."""
        return sum(
            len(m.content) + len(m.reasoning) + sum(len(call.arguments) for call in m.tool_calls) for m in self.messages
        )

    def template_arguments(self) -> dict[str, Any]:
        """For transformers' apply_chat_template."""
        shown = ("name", "description", "parameters")
        tools = [
            {"type": "function", "function": {key: value for key in shown if (value := getattr(tool, key))}}
            for tool in self.tools
        ]
        opens_turn = self.add_generation_prompt
        return {
            "conversation": [_for_template(message, f"messages[{i}]") for i, message in enumerate(self.messages)],
            "tools": tools or None,
            "add_generation_prompt": not self.continue_final_message if opens_turn is None else opens_turn,
            "continue_final_message": self.continue_final_message,
        }


def _for_template(message: Message, where: str) -> dict[str, Any]:
    """Templates test whether a key is there, and write the arguments as JSON themselves."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": _arguments(call.arguments, f"{where}.tool_calls[{index}].arguments"),
            },
        }
        for index, call in enumerate(message.tool_calls)
    ]
    optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    # Templates decide themselves which turns keep their thought.
    optional |= dict.fromkeys(THOUGHT_KEYS, message.reasoning)
    return {"role": message.role, "content": message.content} | {key: v for key, v in optional.items() if v}


def _arguments(text: str, name: str) -> dict[str, Any] | str:
    """A model can write arguments that are no JSON object. They stay text, or its conversation could never go on."""
    _check_length(text, name)
    with contextlib.suppress(InvalidRequestError):
        arguments = Arguments(parse_object(text, name))
        arguments.text = text
        return arguments
    return text
