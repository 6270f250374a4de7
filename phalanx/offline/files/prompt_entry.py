"""Makes a request from one entry of a file of prompts."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from phalanx.client.field_types import RULES, check_type
from phalanx.client.messages import generate_request
from phalanx.errors import InvalidRequestError
from phalanx.offline.params import StructuredOutputsParams
from phalanx.offline.refusals import ANY, refuse_others
from phalanx.protos import inference_pb2 as pb

IDS = ("id", "custom_id")
_INPUTS = ("prompt", "messages", "prompt_token_ids")
_OPTIONS = {*pb.SamplingParams.DESCRIPTOR.fields_by_name, *pb.ChatOptions.DESCRIPTOR.fields_by_name}
_OPTIONS |= {"add_special_tokens"}
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "chat_template_kwargs": "template_variables",
    "guided_json": "json_schema",
    **{f"guided_{name}": name for name in ("regex", "choice", "grammar")},
}
_HARMLESS = {
    **dict.fromkeys(("model", "user", "stream", "stream_options", "store", "service_tier"), ANY),
    **dict.fromkeys(("echo", "use_beam_search"), (False,)),
    **dict.fromkeys(("suffix", "functions", "reasoning_effort"), ("", [])),
    "best_of": (1,),
}
_KNOWN = {*_INPUTS, *_OPTIONS, *_RENAMED, *_HARMLESS, "top_logprobs", "response_format", "structured_outputs"}
# Beside a prompt this is more likely a label, as in "high". It is a setting inside a wrapper.
_KNOWN -= {"priority"}
_WRAPPERS = ("body", "sampling_params", "sampling")
_ROUTES = ("/v1/completions", "/v1/chat/completions")


def own_fields(entry: Any) -> dict[str, Any]:
    """The fields that mean nothing to a request, such as an id or a label."""
    if not isinstance(entry, dict):
        return {}
    used = {*_KNOWN, *_WRAPPERS, *(("method", "url") if "body" in entry else ())}
    return {name: value for name, value in entry.items() if name not in used}


def model_of(entry: Any) -> str:
    """The entry's own `model`, or ""."""
    holders = [entry, *map(entry.get, _WRAPPERS)] if isinstance(entry, dict) else []
    return next((str(each["model"]) for each in reversed(holders) if isinstance(each, dict) and each.get("model")), "")


def make_request(
    entry: Any, defaults: Mapping[str, Any], chat: bool, adapters: Collection[str] = ()
) -> pb.GenerateRequest:
    """An entry's `model` counts only if it is one of `adapters`, since a file may have been made for another server."""
    if (model := model_of(entry)) in adapters:
        defaults = {**defaults, "model": model}
    fields = _flatten(entry) if isinstance(entry, dict) else {"prompt": entry}
    if len(inputs := [name for name in _INPUTS if name in fields]) != 1:
        others = ", ".join(own_fields(entry))[:200]
        found = " and ".join(inputs) or (f"no prompt, only {others}" if others else "no prompt")
        raise InvalidRequestError(f"It has {found}; give one of {', '.join(_INPUTS)}.")
    if not isinstance(prompt := fields.pop(inputs[0]), str | list):
        raise InvalidRequestError(f"{inputs[0]} is {prompt!r:.80}; give text, token ids or messages.")
    if isinstance(prompt, list) and any(isinstance(part, str) for part in prompt):
        raise InvalidRequestError(f"{inputs[0]} is a list of strings; give each prompt a line of its own.")
    if inputs == ["prompt_token_ids"] or (isinstance(prompt, list) and inputs == ["messages"]):
        check_type(inputs[0], prompt, RULES[inputs[0].removeprefix("prompt_")])
    elif isinstance(prompt, list) and prompt:
        check_type("prompt", prompt, RULES["messages" if isinstance(prompt[0], dict) else "token_ids"])
    if isinstance(prompt, str) and prompt and (chat or inputs == ["messages"]):
        prompt = [{"role": "user", "content": prompt}]
    return generate_request(prompt, "", {**defaults, **_options(fields)})


def _flatten(entry: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in entry.items() if name in _KNOWN}
    if "body" in entry:
        if entry.get("url", _ROUTES[0]) not in _ROUTES:
            raise InvalidRequestError(f"url is {entry['url']!r:.80}; it must be {' or '.join(_ROUTES)}.")
        fields["model_defaults"] = True
    for wrapper in _WRAPPERS:
        if not isinstance(inner := _number(entry.get(wrapper)), dict | None):
            raise InvalidRequestError(f"{wrapper} is {inner!r:.80}; it must be an object.")
        fields |= inner or {}
    plain = {name: _number(value) for name, value in fields.items() if name != "metadata"}
    return {name: value for name, value in plain.items() if value is not None}


def _number(value: Any) -> Any:
    """A table with gaps is saved with 12.0 for 12, and NaN for a gap."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else int(value) if value.is_integer() else value


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    """From OpenAI's and vLLM's names to those of phalanx.client."""
    options = {_RENAMED.get(name, name): value for name, value in fields.items()}
    for name in _RENAMED.keys() & fields:
        check_type(name, fields[name], RULES[_RENAMED[name]])
    check_type("top_logprobs", top := options.pop("top_logprobs", 0), RULES["logprobs"])
    if isinstance(options.get("logprobs"), bool):
        options["logprobs"] = top if options["logprobs"] else None
    if isinstance(bias := options.get("logit_bias"), dict):
        options["logit_bias"] = {int(key) if key.isdecimal() else key: value for key, value in bias.items()}
    if not isinstance(constraint := options.pop("structured_outputs", {}), dict):
        raise InvalidRequestError(f"structured_outputs is {constraint!r:.80}; it must be an object.")
    if constraint:
        options |= StructuredOutputsParams(**constraint).options()
    match options.pop("response_format", {"type": "text"}):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            check_type("response_format.json_schema.schema", schema, RULES["json_schema"])
            options["json_schema"] = schema
        case {"type": "json_object"}:
            options["json_object"] = True
        case {"type": "text"}:
            pass
        case _:
            raise InvalidRequestError(
                "response_format must be of type text, json_object, or json_schema with a schema."
            )
    refuse_others({name: options.pop(name) for name in list(options) if name not in _OPTIONS}, _HARMLESS, _OPTIONS)
    return options
