"""The tools of /v1/messages, and which of them the model is offered."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import Fields
from phalanx.scheduler.text import conversation

_WITHOUT_SCHEMA = ("bash_", "browser_", "computer_", "memory_", "text_editor_")
"""The caller runs these, and only Anthropic's models know their arguments. Each type ends with a date."""


class AnthropicTool(Fields):
    type: str | None = Field(None, description="custom, the default. Anthropic's server tools are left out.")
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = Field(None, description="The tool is offered once a tool_reference block names it.")

    @property
    def is_hosted(self) -> bool:
        """Anthropic keeps adding server tools, so they are known by what they lack: a schema of the caller's."""
        kind = self.type or "custom"
        return kind != "custom" and not kind.startswith(_WITHOUT_SCHEMA) and self.input_schema is None

    def read(self, where: str) -> conversation.Tool:
        if self.type not in (None, "custom"):
            raise FieldError(f"{where}.type", f"is {self.type!r:.40}, which is not supported; make it a custom tool")
        if not self.name:
            raise FieldError(f"{where}.name", "is missing")
        return conversation.Tool(self.name, self.description or "", self.input_schema or {}, bool(self.strict))


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ToolChange(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: AnthropicTool | None = None


class Toolbox:
    """Follows the blocks that load, add and remove tools, in the order of the conversation."""

    def __init__(self, tools: Sequence[AnthropicTool]) -> None:
        self._hosted = {tool.name for tool in tools if tool.is_hosted}
        # Anthropic's own search would find deferred tools. It is left out, so they are all offered from the start.
        defers = not any((tool.type or "").startswith("tool_search_tool") for tool in tools)
        self._known: dict[str, conversation.Tool] = {}
        self._offered: dict[str, None] = {}
        for index, tool in enumerate(tools):
            if tool.is_hosted:
                continue
            if (read := tool.read(f"tools[{index}]")).name in self._known:
                raise FieldError(f"tools[{index}].name", f"is {read.name!r:.140}, like that of an earlier tool")
            self._known[read.name] = read
            if not (tool.defer_loading and defers):
                self.load(read.name)

    def load(self, name: str) -> None:
        """A history may name a tool that the caller no longer has."""
        if name in self._known:
            self._offered[name] = None

    def add(self, change: ToolChange, where: str) -> None:
        if (tool := change.definition) and not tool.is_hosted:
            read = tool.read(f"{where}.definition")
            self._known[read.name] = read
        self.load((tool.name if tool else change.name) or "")

    def remove(self, change: ToolChange) -> None:
        self._offered.pop(change.name or "", None)

    def offer(self, choice: AnthropicToolChoice) -> dict[str, Any]:
        """The fields of a `Conversation` that say which tools there are, and which the model may or must call."""
        name = choice.name or "" if choice.type == "tool" else ""
        if choice.type == "tool" and not name:
            raise FieldError("tool_choice.name", "is missing")
        self.load(name)
        if name in self._hosted.difference(self._known) or (
            choice.type == "any" and self._hosted and not self._offered
        ):
            raise FieldError("tool_choice", "forces a server tool, and this server runs none; offer a custom tool")
        return {
            "tools": [self._known[name] for name in self._offered],
            "tool_choice": {"none": "none", "any": "required"}.get(choice.type, "auto"),
            "tool_name": name,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
