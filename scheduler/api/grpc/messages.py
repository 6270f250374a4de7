"""Between the messages of phalanx.v1 and the scheduler's own types."""

import json
from collections.abc import Iterable, Sized
from typing import Any

from phalanx.errors import InvalidRequestError, require
from phalanx.formats.chat_content import ImagePart
from phalanx.formats.sampling_options import OPTIONS
from phalanx.protos import as_int64, shard_pb2
from phalanx.protos import inference_pb2 as pb
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.frontend.prompts import Prompt, WithImages
from phalanx.scheduler.sampling import JSON_OBJECT, Constraint
from phalanx.scheduler.text.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    Message,
    Tool,
    ToolCall,
    parse_object,
)

_LISTS = {name: type(option.default) for name, option in OPTIONS.items() if isinstance(option.default, tuple | dict)}
_OF_RENDERED_CHATS = ("separate_reasoning", "continue_final_message")


def sampling_size(message: pb.SamplingParams) -> int:
    """The work of `read_sampling`, in characters."""
    return sum(len(getattr(message, name, ())) for name in _LISTS) + 10 * len(message.choice.choices)


def read_sampling(message: pb.SamplingParams) -> dict[str, Any]:
    """The fields of `Sampling` that are set."""
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    given.pop("model_defaults", None)
    # A view would keep the whole message in memory.
    for name, kind in _LISTS.items():
        if name in given:
            require(len(given[name]) <= 1 << 20, f"The size of {name}", len(given[name]), "far smaller")
            given[name] = kind(given[name])
    match constraint := message.WhichOneof("constraint"):
        case "json_object":
            given["constraint"] = JSON_OBJECT if given.pop(constraint) else None
        case "choice":
            given["constraint"] = Constraint(constraint, json.dumps(list(given.pop(constraint).choices)))
        case "json_schema" | "regex" | "grammar":
            given["constraint"] = Constraint(constraint, given.pop(constraint))
    return given


def read_prompt(message: Any, inputs: tuple[str, ...]) -> Prompt:
    match [name for name in inputs if getattr(message, name)]:
        case ["messages"] if message.images:
            raise InvalidRequestError(
                "images is set, and there are messages; put each image among a message's parts.", "images"
            )
        case ["messages"]:
            return _read_conversation(message.messages, message.chat)
        case [_] if any(field.name not in _OF_RENDERED_CHATS for field, _ in message.chat.ListFields()):
            raise InvalidRequestError("chat is set, and there are no messages.", "chat")
        case [name]:
            prompt: Prompt = getattr(message, name)
            _check_count("images", message.images)
            images = [_read_image(image, f"images[{index}]") for index, image in enumerate(message.images)]
            return WithImages(getattr(message, name), images) if images else prompt
        case []:
            raise InvalidRequestError(f"The prompt is empty; set one of {', '.join(inputs)}.", "prompt")
        case several:
            raise InvalidRequestError(f"The request has {' and '.join(several)}; set only one.", several[-1])


def _read_conversation(messages: Any, options: pb.ChatOptions) -> Conversation:
    require(len(messages) <= MAX_MESSAGES, "The number of messages", len(messages), f"at most {MAX_MESSAGES:,}")
    require(len(options.tools) <= MAX_TOOLS, "The number of tools", len(options.tools), f"at most {MAX_TOOLS:,}")
    given: dict[str, Any] = {field.name: value for field, value in options.ListFields()}
    given["template_variables"] = parse_object(options.template_variables, "template_variables")
    _check_count("allowed_tools", options.allowed_tools)
    given["allowed_tools"] = list(options.allowed_tools)
    given["tools"] = [
        Tool(tool.name, tool.description, parse_object(tool.parameters, f"tools[{index}].parameters"), tool.strict)
        for index, tool in enumerate(options.tools)
    ]
    _check_count("parts", range(sum(len(message.parts) for message in messages)))
    return Conversation([_read_message(m, f"messages[{index}]") for index, m in enumerate(messages)], **given)


def _read_message(message: pb.ChatMessage, where: str) -> Message:
    parts = [
        _read_image(part.image, f"{where}.parts[{index}]") if part.HasField("image") else part.text
        for index, part in enumerate(message.parts)
    ]
    calls = [ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls]
    return Message.of(
        message.role,
        [*parts, *filter(None, [message.content])],
        calls,
        message.tool_call_id,
        message.name,
        message.reasoning,
    )


def _read_image(image: pb.Image, where: str) -> ImagePart:
    return ImagePart(image.url or image.data, where)


def _check_count(name: str, items: Sized) -> None:
    require(len(items) <= MAX_MESSAGES, f"The number of {name}", len(items), f"at most {MAX_MESSAGES:,}")


def write_response(delta: Delta, weights_id: str) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        text=delta.text,
        token_ids=delta.token_ids,
        request_id=delta.request.id,
        index=delta.index,
        seed=as_int64(delta.request.seed),
        weights_id=weights_id,
    )
    if delta.logprobs or delta.prompt_logprobs or delta.parts:
        response.reasoning = delta.reasoning
        response.logprobs.extend(_write_logprobs(delta.logprobs))
        response.prompt_logprobs.extend(_write_logprobs(delta.prompt_logprobs))
        response.tool_calls.extend(
            pb.ToolCall(id=call.id, name=call.name, arguments=call.text, index=call.index) for call in delta.tool_calls
        )
    if delta.finish_reason:
        response.finish_reason = delta.finish_reason
        response.usage.prompt_tokens = len(delta.request.prompt)
        response.usage.completion_tokens = delta.completion_tokens
        response.usage.cached_tokens = delta.cached_tokens
    if isinstance(delta.stop_reason, str):
        response.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        response.stop_token_id = delta.stop_reason
    return response


def _write_logprobs(entries: Iterable[shard_pb2.Logprobs]) -> list[pb.TokenLogprobs]:
    return [
        pb.TokenLogprobs(logprob=e.logprob, rank=e.rank, top_token_ids=e.top_token_ids, top_logprobs=e.top_logprobs)
        for e in entries
    ]
