"""Tool calls: the grammar that forces them, and the formats in which models write them."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.request import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.tools.readers import CallReader, HermesReader, JsonReader, Llama3Reader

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
        schemas = {tool.name: tool.parameters or {"additionalProperties": False} for tool in tools}
        forced = Constraint("tools", _describe_calls(JsonReader, schemas, single))
        return replace(sampling, constraint=forced), lambda: JsonReader(names, single)
    if not tool_format:
        raise InvalidRequestError(
            "The format of this model's tool calls is unknown, so tool_choice cannot be auto; make it required or "
            f"name a tool, or set --tool-call-parser to one of {', '.join(FORMATS)}."
        )
    reader = FORMATS[tool_format]
    if sampling.constraint:
        # As in any call that the model chooses to make, the arguments need only be an object.
        calls = _describe_calls(reader, {name: {} for name in names}, single)
        sampling = replace(sampling, constraint=replace(sampling.constraint, or_calls=calls))
    return sampling, lambda: reader(names, single)


def _describe_calls(reader: type[CallReader], schemas: dict[str, Any], single: bool) -> str:
    """What grammars/sources.py makes a grammar from."""
    return json.dumps({"schemas": schemas, "single": single, **reader.LAYOUT._asdict()})
