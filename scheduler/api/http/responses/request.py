"""The body of /v1/responses."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.formats.chat_content import parts_of, text_of
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.chats import Function
from phalanx.scheduler.api.http.openai.constraints import ConstraintFields
from phalanx.scheduler.api.http.openai.fields import UNSUPPORTED, CallersTool, Fields, Int32, Items
from phalanx.scheduler.api.http.openai.requests import GenerationRequest
from phalanx.scheduler.frontend.prompts import Prompt
from phalanx.scheduler.sampling import JSON_OBJECT, Constraint
from phalanx.scheduler.text import conversation
from phalanx.scheduler.text.conversation import Conversation, Message, ToolCall

NOTHING_IS_STORED = "this server stores nothing; send the whole conversation in input, with earlier output items"


class Item(Fields):
    type: str = Field("message", description="message, function_call, function_call_output or reasoning.")
    role: str | None = None
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Any] | None = None

    def read(self, where: str) -> Message:
        match self.type:
            case "message" if self.role and self.content is None:
                raise FieldError(f"{where}.content", "is missing")
            case "message" if self.role:
                return Message.of(self.role, parts_of(self.content, where))
            case "function_call" if self.name:
                return Message("assistant", "", [ToolCall(self.call_id or "", self.name, self.arguments or "")])
            case "function_call_output":
                return Message.of("tool", parts_of(self.output, where), (), self.call_id or "")
            case "reasoning":
                return Message("assistant", "", reasoning=text_of(parts_of(self.content or self.summary, where)))
            case "message" | "function_call":
                raise FieldError(f"{where}.{'role' if self.type == 'message' else 'name'}", "is missing")
            case "item_reference":
                raise FieldError(where, f"refers to an item, and {NOTHING_IS_STORED}")
        raise FieldError(f"{where}.type", f"is {self.type!r:.40}, which is not supported")


class Tool(Function, CallersTool):
    type: Literal["function"] = "function"
    strict: bool | None = None


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[Tool] | None = None


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class Text(Fields):
    format: Format | None = None


class Reasoning(Fields):
    effort: str | None = None


class ResponsesRequest(GenerationRequest):
    unsupported: ClassVar = UNSUPPORTED | {"background": (False,), "top_logprobs": (0,), "prompt": ()}

    input: str | Items[Item] = Field(examples=["Name three planets."])
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "required", "none"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    include: Items[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: str | None = Field(None, description="Refused: nothing is stored.")
    conversation: Any = Field(None, description="Likewise.")
    n: Literal[1] | None = None

    def prompts(self) -> Sequence[Prompt]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise FieldError(name, f"cannot be followed: {NOTHING_IS_STORED}")
        if "message.output_text.logprobs" in (self.include or ()):
            raise FieldError("include", "asks for log-probabilities, which /v1/chat/completions has and this lacks")
        choice = self.tool_choice or "auto"
        if isinstance(choice, ToolChoice) and not (choice.name if choice.type == "function" else choice.tools):
            raise FieldError("tool_choice", "names no tool")
        effort = {"reasoning_effort": self.reasoning.effort} if self.reasoning and self.reasoning.effort else {}
        chat = Conversation(
            messages=self._messages(),
            tools=[conversation.Tool(t.name, t.description or "", t.parameters or {}) for t in self.tools or ()],
            tool_choice=choice.mode or "auto" if isinstance(choice, ToolChoice) else choice,
            tool_name=choice.name or "" if isinstance(choice, ToolChoice) else "",
            allowed_tools=[tool.name for tool in choice.tools or ()] if isinstance(choice, ToolChoice) else (),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_variables=(self.chat_template_kwargs or {}) | effort,
            stream_tool_calls=True,
            separate_reasoning=True,
        )
        return [chat]

    def constraint(self) -> Constraint | None:
        wanted, other = self.text and self.text.format, ConstraintFields.constraint(self)
        if not wanted or wanted.type == "text":
            return other
        if other:
            raise FieldError("text.format", "is set, and so is another constraint; set only one")
        if wanted.type == "json_object":
            return JSON_OBJECT
        if wanted.json_schema is None:
            raise FieldError("text.format.schema", "is missing")
        return Constraint("json_schema", json.dumps(wanted.json_schema, ensure_ascii=False))

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        names = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "reasoning",
            "tools",
            "tool_choice",
            "text",
        }
        given = self.model_dump(
            include={*names, "metadata", "parallel_tool_calls", "truncation"}, by_alias=True, exclude_none=True
        )
        usual = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled"}
        return dict.fromkeys(sorted(names)) | usual | {"metadata": {}, "text": {"format": {"type": "text"}}} | given

    def _messages(self) -> list[Message]:
        """An assistant's turn arrives as several items: its thought, its text and each of its calls."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input  # type: ignore[call-arg]
        turns = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            new, last = item.read(f"input[{index}]"), turns[-1] if turns else None
            is_more = last and last.role == new.role == "assistant" and len(last.tool_calls) < conversation.MAX_TOOLS
            if last and is_more and not (new.reasoning or new.images or (new.content and last.content)):
                turns[-1] = replace(
                    last, content=last.content + new.content, tool_calls=[*last.tool_calls, *new.tool_calls]
                )
            else:
                turns.append(new)
        return turns

    def _own_sampling(self) -> dict[str, Any]:
        truncated = {"truncate_prompt_tokens": -1} if self.truncation == "auto" else {}
        most = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return {"max_tokens": most, "prompt_logprobs": None, **truncated}
