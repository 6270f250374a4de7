"""The fields that make a conversation."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from phalanx.formats.chat_content import parts_of
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.fields import Fields, Items
from phalanx.scheduler.text import conversation


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Fields):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction

    def read(self) -> conversation.ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return conversation.ToolCall(self.id or "", self.function.name, text)


class ChatTurn(Fields):
    unsupported: ClassVar = {"audio": (), "function_call": ()}

    role: str = Field(examples=["user"], description="system, developer, user, assistant, tool or another.")
    content: str | list[Any] | None = Field(
        None,
        description='Or parts: {"type": "text", "text": ...} and {"type": "image_url", "image_url": {"url": ...}}.',
    )
    name: str | None = None
    tool_calls: Items[ChatToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: Any = Field(None, description="The thought of an assistant's turn, for templates that show it.")
    reasoning_content: Any = Field(None, description="Its older name.")

    def read(self, where: str) -> conversation.Message:
        parts, calls = parts_of(self.content, where), [call.read() for call in self.tool_calls or ()]
        thought = next((text for text in (self.reasoning, self.reasoning_content) if isinstance(text, str)), "")
        return conversation.Message.of(self.role, parts, calls, self.tool_call_id or "", self.name or "", thought)


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Holds the arguments to the schema, even with tool_choice auto.")


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool] = Field(min_length=1)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatFields(Fields):
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["auto", "required", "none"] | ChatTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] | None = Field(None, description="A variable of the chat template.")
    reasoning_effort: str | None = Field(None, description="Likewise. none turns thought off.")
    mm_processor_kwargs: Any = Field(None, description="Refused with images; the server has a flag for it.")

    def conversation(self, messages: list[ChatTurn]) -> conversation.Conversation:
        choice, functions = self.tool_choice or "auto", [tool.function for tool in self.tools or ()]
        allowed = []
        if isinstance(choice, AllowedTools):
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        variables = {"documents": self.documents, "reasoning_effort": self.reasoning_effort}
        chat = conversation.Conversation(
            messages=[message.read(f"messages[{index}]") for index, message in enumerate(messages)],
            tools=[
                conversation.Tool(f.name, f.description or "", f.parameters or {}, bool(f.strict)) for f in functions
            ],
            tool_choice="auto" if isinstance(choice, ChatTool) else choice,
            tool_name=choice.function.name if isinstance(choice, ChatTool) else "",
            allowed_tools=allowed,
            stream_tool_calls=True,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            template_variables=(self.chat_template_kwargs or {}) | {k: v for k, v in variables.items() if v},
        )
        if self.mm_processor_kwargs and chat.images:
            raise FieldError("mm_processor_kwargs", "is not supported in a request; use --mm-processor-kwargs")
        return chat
