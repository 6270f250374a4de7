"""The body of /v1/responses."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.errors import require
from phalanx.formats.chat_content import parts_of, text_of
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.constraints import ConstraintFields
from phalanx.scheduler.api.http.openai.fields import UNSUPPORTED, Fields, Int32, Items
from phalanx.scheduler.api.http.openai.requests import GenerationRequest
from phalanx.scheduler.api.http.responses.tools import (
    SEARCH,
    Offer,
    ResponsesTool,
    ToolChoice,
    arguments_of,
    choice_of,
    full_name,
    offers_of,
)
from phalanx.scheduler.sampling import JSON_OBJECT, Constraint
from phalanx.scheduler.text import conversation
from phalanx.scheduler.text.conversation import Conversation, Message, ToolCall

NOTHING_IS_STORED = "this server stores nothing; send the whole conversation in input, with earlier output items"


class Item(Fields):
    type: str = Field("message", description="message, reasoning, a tool's call or output, or additional_tools.")
    role: str | None = None
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = Field(None, description="Of a custom_tool_call.")
    output: str | list[Any] | None = None
    execution: str | None = Field(None, description="client, if the caller ran this tool search.")
    tools: Items[ResponsesTool] | None = Field(None, description="Those that the item makes available.")

    def read(self, where: str) -> Message | None:
        match self.type:
            case "message" if self.role and self.content is None:
                raise FieldError(f"{where}.content", "is missing")
            case "message" if self.role:
                return Message.of(self.role, parts_of(self.content, where))
            case "function_call" | "custom_tool_call" if self.name:
                return self._call(full_name(self.namespace, self.name))
            case "function_call_output" | "custom_tool_call_output":
                return Message.of("tool", parts_of(self.output, where), (), self.call_id or "")
            case "tool_search_call" if self.execution == "client":
                return self._call(SEARCH)
            case "tool_search_output" if self.execution == "client":
                names = ", ".join(offer.function.name for offer in self.offers(where))
                return Message("tool", f"Tools found: {names or 'none'}.", (), self.call_id or "")
            case "additional_tools" | "tool_search_call" | "tool_search_output" | "web_search_call":
                # None has anything for the model to read. A hosted search keeps its results to itself.
                return None
            case "reasoning":
                return Message("assistant", "", reasoning=text_of(parts_of(self.content or self.summary, where)))
            case "message" | "function_call" | "custom_tool_call":
                raise FieldError(f"{where}.{'role' if self.type == 'message' else 'name'}", "is missing")
            case "item_reference":
                raise FieldError(where, f"refers to an item, and {NOTHING_IS_STORED}")
        raise FieldError(f"{where}.type", f"is {self.type!r:.40}, which is not supported")

    def offers(self, where: str) -> list[Offer]:
        return list(offers_of(self.tools or (), f"{where}.tools"))

    def _call(self, name: str) -> Message:
        arguments = arguments_of(self.input or "") if self.type == "custom_tool_call" else self.arguments or ""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return Message("assistant", "", [ToolCall(self.call_id or "", name, text)])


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
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "required", "none"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    truncation: Literal["auto", "disabled"] | None = Field(None, description="auto drops old items that do not fit.")
    metadata: dict[str, str] | None = None
    include: Items[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: str | None = Field(None, description="Refused: nothing is stored.")
    conversation: Any = Field(None, description="Likewise.")
    n: Literal[1] | None = None

    @functools.cached_property
    def offers(self) -> list[Offer]:
        """The request's tools, and then those that its items add. Searches often find a tool more than once."""
        offers = list(offers_of(self.tools or (), "tools"))
        added = {
            offer.function.name: offer
            for index, item in enumerate(self._items)
            for offer in item.offers(f"input[{index}]")
        }
        offers = [added.pop(offer.function.name, offer) for offer in offers] + list(added.values())
        most = conversation.MAX_TOOLS
        require(len(offers) <= most, "The number of tools", len(offers), f"at most {most:,}")
        return offers

    def prompts(self) -> Sequence[Conversation]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise FieldError(name, f"cannot be followed: {NOTHING_IS_STORED}")
        if "message.output_text.logprobs" in (self.include or ()):
            raise FieldError("include", "asks for log-probabilities, which /v1/chat/completions has and this lacks")
        effort = {"reasoning_effort": self.reasoning.effort} if self.reasoning and self.reasoning.effort else {}
        chat = Conversation(
            messages=self._messages(),
            tools=[offer.function for offer in self.offers],
            **choice_of(self.tool_choice, self.offers, has_hosted=any(tool.is_hosted for tool in self.tools or ())),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            template_variables=(self.chat_template_kwargs or {}) | effort,
            stream_tool_calls=True,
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
        """The settings that a response repeats. Its tools show the caller which were left out."""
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
        kept = zip(self.tools or (), given.get("tools", ()), strict=True)
        given["tools"] = [dumped for tool, dumped in kept if not tool.is_hosted]
        usual = {"tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled"}
        return dict.fromkeys(sorted(names)) | usual | {"metadata": {}, "text": {"format": {"type": "text"}}} | given

    @property
    def _items(self) -> list[Item]:
        return (
            [Item.model_validate({"role": "user", "content": self.input})]
            if isinstance(self.input, str)
            else self.input
        )

    def _messages(self) -> list[Message]:
        """An assistant's turn arrives as several items: its thought, its text and each of its calls."""
        turns = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(self._items):
            if not (new := item.read(f"input[{index}]")):
                continue
            last = turns[-1] if turns else None
            is_more = last and last.role == new.role == "assistant" and len(last.tool_calls) < conversation.MAX_TOOLS
            if last and is_more and not (new.reasoning or new.images or (new.content and last.content)):
                turns[-1] = replace(
                    last, content=last.content + new.content, tool_calls=[*last.tool_calls, *new.tool_calls]
                )
            else:
                turns.append(new)
        return turns

    def _own_sampling(self) -> dict[str, Any]:
        most = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return {"max_tokens": most, "prompt_logprobs": None}
