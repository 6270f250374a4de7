"""The bodies of /v1/messages and of its count_tokens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.formats.chat_content import ImagePart
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import UNSUPPORTED, Body, CallersTool, Fields, Int32, Items
from phalanx.scheduler.api.http.openai.requests import SamplingFields
from phalanx.scheduler.frontend.prompts import Prompt
from phalanx.scheduler.sampling import Constraint
from phalanx.scheduler.text import conversation
from phalanx.scheduler.text.conversation import Conversation, Message, ToolCall


class Source(Fields):
    type: str = Field(description="base64 or url.")
    data: str | None = None
    url: str | None = None


class ContentBlock(Fields):
    type: str = Field(description="text, image, tool_use, tool_result, thinking or redacted_thinking.")
    text: str | None = None
    thinking: str | None = None
    source: Source | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | Items[ContentBlock] | None" = None
    is_error: bool | None = None

    def part(self, where: str) -> str | ImagePart:
        match self.type, self.source:
            case "text", _ if self.text is not None:
                return self.text
            case "image", Source(type="base64", data=str(data)):
                return ImagePart(f"data:;base64,{data}", where)
            case "image", Source(type="url", url=str(url)):
                return ImagePart(url, where)
            case "text" | "image", _:
                raise FieldError(where, "needs text, or else a source with base64 data or a url")
        raise FieldError(f"{where}.type", f"is {self.type!r:.40}, which is not supported there")


def _parts(content: str | list[ContentBlock] | None, where: str) -> list[str | ImagePart]:
    if not isinstance(content, list):
        return [content or ""]
    return [block.part(f"{where}[{index}]") for index, block in enumerate(content)]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def read(self, where: str) -> Iterator[Message]:
        """The results of tools arrive in a user's turn, and are messages of their own to a template."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        parts, calls, thoughts, has_results = [], [], [], False
        for index, block in enumerate(self.content):
            place = f"{where}.content[{index}]"
            if block.type == "tool_result":
                result = ["The tool failed."] * bool(block.is_error) + _parts(block.content, f"{place}.content")
                yield Message.of("tool", result, (), block.tool_use_id or "")
                has_results = True
            elif block.type == "tool_use":
                arguments = json.dumps(block.input or {}, ensure_ascii=False)
                calls.append(ToolCall(block.id or "", block.name or "", arguments))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or "")
            else:
                parts.append(block.part(place))
        if parts or calls or not has_results:
            yield Message.of(self.role, parts, calls, "", "", "\n\n".join(filter(None, thoughts)))


class AnthropicTool(CallersTool):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: str = Field(description="disabled turns thought off. A budget has no effect.")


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
        messages = [Message.of("system", _parts(self.system, "system"))] if self.system else []
        messages += [each for index, turn in enumerate(self.messages) for each in turn.read(f"messages[{index}]")]
        choice, variables = self.tool_choice or AnthropicToolChoice(type="auto"), dict(self.chat_template_kwargs or {})
        if choice.type == "tool" and not choice.name:
            raise FieldError("tool_choice.name", "is missing")
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.thinking:
            variables |= {"reasoning_effort": "none"} if self.thinking.type == "disabled" else {"enable_thinking": True}
        last = messages[-1] if messages else Message("user", "")
        chat = Conversation(
            messages=messages,
            tools=[conversation.Tool(t.name, t.description or "", t.input_schema or {}) for t in self.tools or ()],
            tool_choice="none" if choice.type == "none" else "required" if choice.type == "any" else "auto",
            tool_name=choice.name or "" if choice.type == "tool" else "",
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
            template_variables=variables,
            stream_tool_calls=True,
            separate_reasoning=True,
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
        if self.stop_sequences:
            given["stop"] = self.stop_sequences
        if wanted := (self.output_config and self.output_config.format) or self.output_format:
            given["constraint"] = Constraint("json_schema", json.dumps(wanted.json_schema, ensure_ascii=False))
        return given
