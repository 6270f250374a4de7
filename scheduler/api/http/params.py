"""An error's `param`: the caller's own name for the field that the scheduler found at fault."""

import re
from typing import Any

from pydantic import BaseModel

from phalanx.scheduler.api.http.openai.chats import ChatFields

CONSTRAINT_PARAM = "phalanx.constraint_param"
"""The key, in a request's scope, of the field that holds its constraint."""

_CONSTRAINTS = (
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("text.format", "output_config.format", "output_format"),
)
_NAMES = {
    "allowed_tools": ("tool_choice",),
    "constraint": _CONSTRAINTS,
    "documents": ("documents", "items", "text_2", "data_2"),
    "logprobs": ("top_logprobs", "logprobs"),
    "max_tokens": ("max_output_tokens", "max_completion_tokens", "max_tokens"),
    "messages": ("messages", "input"),
    "name": ("lora_name",),
    "path": ("lora_path",),
    "prompt": ("messages", "input", "prompt"),
    "prompt_logprobs": ("prompt_logprobs", "logprobs"),
    "query": ("query", "queries", "text_1", "data_1"),
    "stop": ("stop_sequences", "stop"),
    "template_variables": ("chat_template_kwargs",),
    "thinking_token_budget": ("thinking.budget_tokens", "thinking_token_budget"),
    "token_ids": ("tokens",),
    "tool_name": ("tool_choice",),
}
"""For a name of the scheduler's, the fields that can set it. The first that a request has is the one that did."""


def param_of(field: str, body: BaseModel) -> str | None:
    head = re.split(r"\W", field)[0]
    given = next((name for name in _NAMES.get(head, ()) if _value(body, name) is not None), None)
    if head not in type(body).model_fields:
        return given
    if ".tool_calls[" in field:
        # The scheduler's messages are numbered like the caller's only in a chat completion. Other APIs regroup theirs.
        return field.replace("].arguments", "].function.arguments") if isinstance(body, ChatFields) else given
    return given or field if head == field else field


def _value(body: Any, path: str) -> Any:
    for name in path.split("."):
        body = getattr(body, name, None) if name in getattr(type(body), "model_fields", ()) else None
    return body
