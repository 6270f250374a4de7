"""The shapes in which vLLM takes prompts and conversations."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, TypedDict

from phalanx.client.images import list_images
from phalanx.client.messages import generate_request
from phalanx.errors import InvalidRequestError
from phalanx.offline.refusals import ANY, BadArgumentError, as_bad_argument, refuse_others
from phalanx.protos import inference_pb2 as pb


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt

_HARMLESS: dict[str, Any] = {
    **dict.fromkeys(("mm_processor_kwargs", "prompt_embeds"), ({},)),
    **dict.fromkeys(("multi_modal_data", "multi_modal_uuids", "cache_salt"), ANY),
}


def list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = _listed(prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def one_for_each(given: Any, count: int, name: str, kind: type, may_be_none: bool = False) -> list[Any]:
    """The argument `name` is one value for all the prompts, or a list with a value for each."""
    listed = list(given) if isinstance(given, list | tuple) else [given] * count
    if not all(isinstance(each, kind) or (may_be_none and each is None) for each in listed):
        raise BadArgumentError(f"{name} must be a phalanx.{kind.__name__}, or a list of them.")
    if len(listed) != count:
        raise BadArgumentError(f"There are {count:,} prompts and {len(listed):,} {name}.")
    return listed


def list_conversations(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise BadArgumentError("messages must be a list of messages, or a list of such lists.")
    listed = list(messages)
    return [listed] if listed and isinstance(listed[0], Mapping) else listed


def read_prompt(prompt: Any) -> tuple[str | None, list[int] | None]:
    """Its text and its tokens, of which at least one is known."""
    text, token_ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
    if isinstance(prompt, Mapping):
        rest = dict(prompt)
        text, token_ids = rest.pop("prompt", None), rest.pop("prompt_token_ids", None)
        refuse_others(rest, _HARMLESS, ("prompt", "prompt_token_ids"))
    if token_ids is None and isinstance(text, str):
        return text, None
    if isinstance(token_ids, Iterable) and not isinstance(token_ids, bytes):
        token_ids = _listed(token_ids)
        if all(isinstance(token_id, int | numbers.Integral) for token_id in token_ids):
            return text, list(map(int, token_ids))
    raise InvalidRequestError(f"It is {prompt!r:.80}; give text, token ids, or a dict with prompt or prompt_token_ids.")


def read_images(prompt: Any) -> list[pb.Image]:
    data = (prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None) or {}
    if not isinstance(data, Mapping) or any(kind != "image" and value is not None for kind, value in data.items()):
        raise InvalidRequestError('multi_modal_data must be {"image": ...}; Phalanx takes no other kind.')
    return [] if data.get("image") is None else list_images(data["image"])


def read_extras(prompts: list[Any], priorities: Any) -> list[pb.SamplingParams]:
    """What each prompt has of its own among the fields of sampling."""
    priorities = _listed(priorities) if isinstance(priorities, Iterable) else [None] * len(prompts)
    if len(priorities) != len(prompts):
        raise BadArgumentError(f"There are {len(prompts):,} prompts and {len(priorities):,} of priority.")
    extras = []
    for index, (prompt, priority) in enumerate(zip(prompts, priorities, strict=True)):
        with as_bad_argument(index):
            salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
            extras.append(generate_request("", "", {"cache_salt": salt or None, "priority": priority}).sampling)
    return extras


def check_conversation(messages: Any) -> None:
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(m, Mapping) for m in messages)):
        raise InvalidRequestError(f"It is {messages!r:.80}; give a list of dicts with role and content.")


def _listed(values: Any) -> list[Any]:
    """An array or a tensor gives plain numbers."""
    return list(values.tolist() if hasattr(values, "tolist") and getattr(values, "ndim", None) != 0 else values)
