"""Makes phalanx.v1 requests from Python values."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from phalanx.client.field_types import check_types
from phalanx.client.images import image_message, list_images
from phalanx.errors import InvalidRequestError
from phalanx.formats.chat_content import parts_of, text_of
from phalanx.protos import inference_pb2 as pb

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Request = TypeVar("Request", bound=Message)

_CHAT_OPTIONS = {field.name for field in pb.ChatOptions.DESCRIPTOR.fields}
_CONSTRAINTS = [field.name for field in pb.SamplingParams.DESCRIPTOR.oneofs_by_name["constraint"].fields]


def generate_request(
    prompt: Prompt, request_id: str, options: Mapping[str, Any], model: str | None = None
) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    with _sending("request_id"):
        request.request_id = request_id
    sampling = _fill_input(request, prompt, options, model)
    if len(constraints := [name for name in _CONSTRAINTS if sampling.get(name, False) is not False]) > 1:
        raise InvalidRequestError(f"The request has {' and '.join(constraints)}; set only one.")
    for name, value in sampling.items():
        with _sending(name):
            if not (name == "json_object" and value is False):
                request.sampling.MergeFrom(pb.SamplingParams(**{name: _plain(name, value)}))
    return request


def tokenize_request(prompt: Prompt, options: Mapping[str, Any], model: str | None = None) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest()
    for name in _fill_input(request, prompt, options, model):
        raise InvalidRequestError(f"Cannot send {name}: it has no bearing on tokenising.")
    return request


def detokenize_request(token_ids: Sequence[int], model: str | None = None) -> pb.DetokenizeRequest:
    check_types({"model": model})
    with _sending("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids, model=model)


def info_request(model: str | None) -> pb.GetModelInfoRequest:
    with _sending("model"):
        return pb.GetModelInfoRequest(model=model)


def message_of(kind: type[Request], **fields: Any) -> Request:
    """A field that is None stays unset, and a wrong one is refused by name."""
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in fields.items()}
    check_types(given)
    message = kind()
    for name, value in given.items():
        with _sending(name):
            message.MergeFrom(kind(**{name: value}))
    return message


def _fill_input(request: Any, prompt: Any, options: Mapping[str, Any], model: str | None) -> dict[str, Any]:
    """Returns the options that are not about the input."""
    rest = {name: value for name, value in options.items() if value is not None}
    with _sending("prompt"):
        name = "prompt" if isinstance(prompt, str) else "token_ids"
        if name == "token_ids" and len(prompt) and isinstance(prompt[0], Mapping):
            name = "messages"
    check_types({**rest, "messages": prompt if name == "messages" else None})
    with _sending(name):
        request.MergeFrom(type(request)(**{name: _plain(name, prompt)}))
    with _sending("add_special_tokens"):
        request.MergeFrom(type(request)(add_special_tokens=rest.pop("add_special_tokens", None)))
    with _sending("images"):
        request.images.extend(list_images(rest.pop("images", [])))
    with _sending("model"):
        request.model = rest.pop("model", model or "")
    if "weights_id" in rest:
        with _sending("weights_id"):
            request.weights_id = rest.pop("weights_id")
    if "resume_token_ids" in rest:
        with _sending("resume_token_ids"):
            request.resume_token_ids[:] = rest.pop("resume_token_ids")
    if isinstance(rest.get("tool_choice"), Mapping):
        with _sending("tool_choice"):
            rest["tool_name"] = rest.pop("tool_choice")["function"]["name"]
    for name in _CHAT_OPTIONS.intersection(rest):
        with _sending(name):
            request.chat.MergeFrom(pb.ChatOptions(**{name: _plain(name, rest.pop(name))}))
    return rest


def _plain(name: str, value: Any) -> Any:
    """Takes OpenAI's shapes, and JSON that is not yet text."""
    match name:
        case "stop" if isinstance(value, str):
            return [value]
        case "choice" if isinstance(value, list | tuple):
            return pb.Choice(choices=value)
        case "json_schema" | "template_variables" | "parameters" | "arguments" if isinstance(value, Mapping):
            return json.dumps(value)
        case "tools":
            return [_function(tool, "name", "description", "parameters", "strict") for tool in value]
        case "tool_calls":
            return [_function(call, "id", "name", "arguments") for call in value]
        case "messages":
            return [_message(message, f"messages[{index}]") for index, message in enumerate(value)]
    return value


def _function(value: Any, *names: str) -> Any:
    if not isinstance(value, Mapping):
        return value
    flat = {**value, **value.get("function", {})}
    return {name: _plain(name, flat[name]) for name in names if flat.get(name) is not None}


def _message(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    given = {name.replace("reasoning_content", "reasoning"): value for name, value in message.items() if value}
    fields = {name: _plain(name, value) for name, value in given.items()}
    parts = parts_of(message.get("content"), where)
    if all(isinstance(part, str) for part in parts):
        return fields | {"content": text_of(parts)}
    sent = [{"text": p} if isinstance(p, str) else {"image": image_message(p.source, p.where)} for p in parts]
    return fields | {"content": "", "parts": sent}


@contextlib.contextmanager
def _sending(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"Cannot send {name}: {error}") from None
