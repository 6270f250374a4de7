"""The bodies of /v1/messages and of its count_tokens."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.formats.chat_content import ImagePart
from phalanx.scheduler.api.http.anthropic.tools import AnthropicTool, AnthropicToolChoice, Toolbox, ToolChange
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import UNSUPPORTED, Body, Fields, Int32, Items
from phalanx.scheduler.api.http.openai.sampling_fields import SamplingFields
from phalanx.scheduler.frontend.prompts import Prompt
from phalanx.scheduler.sampling import Constraint
from phalanx.scheduler.text.conversation import Conversation, Message, ToolCall

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED_BLOCKS = ("server_tool_use", "web_search_tool_result", "tool_search_tool_result")
"""What Anthropic's own tools leave in a conversation that began there. None has text that a model could read."""


class ImageSource(Fields):
    type: str = Field(description="base64 or url.")
    data: str | None = None
    url: str | None = None


class ContentBlock(Fields):
    type: str = Field(description="Such as text, image, thinking, tool_use, tool_result or tool_reference.")
    text: str | None = None
    thinking: str | None = None
    source: ImageSource | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: str | None = Field(None, description="Of a tool_reference.")
    tool: ToolChange | None = Field(None, description="Of a tool_addition or a tool_removal.")
    content: "str | Items[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None

    def part(self, where: str) -> str | ImagePart:
        match self.type, self.source:
            case "text", _ if self.text is not None:
                return self.text
            case "image", ImageSource(type="base64", data=str(data)):
                return ImagePart(f"data:;base64,{data}", where)
            case "image", ImageSource(type="url", url=str(url)):
                return ImagePart(url, where)
            case "tool_reference", _ if self.tool_name:
                return f"The tool {self.tool_name} can now be called."
            case "text" | "image", _:
                raise FieldError(where, "needs text, or else a source with base64 data or a url")
        raise FieldError(f"{where}.type", f"is {self.type!r:.40}, which is not supported there")


def _blocks(content: str | list[ContentBlock] | ContentBlock | None) -> list[ContentBlock]:
    if content is None or isinstance(content, str):
        return [ContentBlock.model_validate({"type": "text", "text": content or ""})]
    return content if isinstance(content, list) else [content]


def _system(content: str | list[ContentBlock] | None) -> list[Message]:
    """Claude Code opens with a line for Anthropic's billing. It varies, so nothing after it would be found cached."""
    parts = [block.part(f"system[{index}]") for index, block in enumerate(_blocks(content))]
    if parts and isinstance(first := parts[0], str):
        parts[:1] = filter(None, [_BILLING_LINE.sub("", first)])
    return [Message.of("system", parts)] if parts else []


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def read(self, where: str, toolbox: Toolbox) -> Iterator[Message]:
        """The results of tools arrive in a user's turn, and are messages of their own to a template."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        parts: list[str | ImagePart] = []
        calls, thoughts = [], []
        for index, block in enumerate(self.content):
            place = f"{where}.content[{index}]"
            if block.type == "tool_result":
                yield _result(block, place, toolbox)
            elif block.type == "tool_use":
                arguments = json.dumps(block.input or {}, ensure_ascii=False)
                calls.append(ToolCall(block.id or "", block.name or "", arguments))
                toolbox.load(block.name or "")
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or "")
            elif block.type == "tool_addition" and block.tool:
                toolbox.add(block.tool, f"{place}.tool")
            elif block.type == "tool_removal" and block.tool:
                toolbox.remove(block.tool)
            elif block.type not in _HOSTED_BLOCKS:
                parts.append(block.part(place))
                toolbox.load(block.tool_name or "")
        if parts or calls or thoughts or not self.content:
            yield Message.of(self.role, parts, calls, "", "", "\n\n".join(filter(None, thoughts)))


def _result(block: ContentBlock, where: str, toolbox: Toolbox) -> Message:
    parts: list[str | ImagePart] = ["The tool failed."] if block.is_error else []
    for index, inner in enumerate(_blocks(block.content)):
        parts.append(inner.part(f"{where}.content[{index}]"))
        toolbox.load(inner.tool_name or "")
    return Message.of("tool", parts, (), block.tool_use_id or "")


class Thinking(Fields):
    type: str = Field(description="disabled turns thought off, and any other type turns it on.")
    budget_tokens: Int32 | None = Field(None, description="The thought is closed after this many tokens.")


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    unsupported: ClassVar = UNSUPPORTED | {"mcp_servers": (), "container": ()}

    messages: Items[Turn]
    system: str | Items[ContentBlock] | None = None
    tools: Items[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> Sequence[Prompt]:
        toolbox, messages = Toolbox(self.tools or ()), _system(self.system)
        for index, turn in enumerate(self.messages):
            messages += turn.read(f"messages[{index}]", toolbox)
        variables = dict(self.chat_template_kwargs or {})
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.thinking:
            variables |= {"reasoning_effort": "none"} if self.thinking.type == "disabled" else {"enable_thinking": True}
        last = messages[-1] if messages else Message("user", "")
        chat = Conversation(
            messages=messages,
            **toolbox.offer(self.tool_choice or AnthropicToolChoice(type="auto")),
            continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
            template_variables=variables,
            stream_tool_calls=True,
        )
        return [chat]


class MessagesRequest(SamplingFields, CountRequest):
    max_tokens: Int32
    stop_sequences: Items[str] | None = None
    stream: bool | None = None
    n: Literal[1] | None = None
    add_special_tokens: bool | None = None
    request_id: str | None = Field(None, description="Used if there is no X-Request-Id header.")

    def _own_sampling(self) -> dict[str, Any]:
        given: dict[str, Any] = {"prompt_logprobs": None}
        if self.thinking and self.thinking.type != "disabled" and self.thinking.budget_tokens is not None:
            given["thinking_token_budget"] = self.thinking.budget_tokens
        if self.stop_sequences:
            given["stop"] = self.stop_sequences
        if wanted := (self.output_config and self.output_config.format) or self.output_format:
            given["constraint"] = Constraint("json_schema", json.dumps(wanted.json_schema, ensure_ascii=False))
        return given
