"""Tool calls: the grammar that forces them, and the formats in which models write them."""

import json
from collections.abc import Callable
from dataclasses import replace

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.conversation import Conversation, Tool
from phalanx.scheduler.grammars.wire import JSON_STYLE
from phalanx.scheduler.request import Constraint, Sampling
from phalanx.scheduler.tools.readers import CallReader, HermesReader, JsonReader, Llama3Reader

FORMATS: dict[str, type[CallReader]] = {"hermes": HermesReader, "llama3_json": Llama3Reader}


def detect_format(chat_template: object) -> str | None:
    return next((name for name, reader in FORMATS.items() if reader.SIGN in str(chat_template)), None)


def plan_calls(
    conversation: Conversation, sampling: Sampling, tool_format: str | None
) -> tuple[Sampling, Callable[[], CallReader] | None]:
    """The sampling for a reply, and what makes a reader of its calls."""
    if not conversation.tools or conversation.tool_choice == "none":
        return sampling, None
    tools = [tool for tool in conversation.tools if conversation.tool_name in ("", tool.name)]
    names, single = [tool.name for tool in tools], bool(conversation.tool_name or not conversation.parallel_tool_calls)
    if conversation.tool_name or conversation.tool_choice == "required":
        if sampling.constraint:
            raise InvalidRequestError("A forced tool call has a grammar of its own; drop the other output constraint.")
        return replace(sampling, constraint=_grammar(tools, single)), lambda: JsonReader(names, single)
    if not tool_format:
        raise InvalidRequestError(
            "The format of this model's tool calls is unknown, so tool_choice cannot be auto; make it required or "
            f"name a tool, or set --tool-call-parser to one of {', '.join(FORMATS)}."
        )
    return sampling, lambda: FORMATS[tool_format](names, single)


def _grammar(tools: list[Tool], single: bool) -> Constraint:
    """Each schema is a grammar of its own, so that its $refs keep their meaning."""
    rules = []
    for index, tool in enumerate(tools):
        schema = {"type": "object", **(tool.parameters or {"additionalProperties": False}), "x-guidance": JSON_STYLE}
        opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        rules += [f'call_{index}: {opening} arguments_{index} "}}"', f"arguments_{index}: %json {json.dumps(schema)}"]
    calls = "call: " + " | ".join(f"call_{index}" for index in range(len(tools)))
    return Constraint("lark", "\n".join(["start: call" if single else 'start: call ("; " call)*', calls, *rules]))
