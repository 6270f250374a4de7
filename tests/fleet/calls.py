"""Calls of every kind, through the unmodified SDKs and our gRPC client, none of which tries a second time."""

import itertools
import random
from collections import defaultdict
from typing import Any, NamedTuple

import anthropic
import openai
from google.protobuf.json_format import MessageToDict

from phalanx.client import Client

MODEL = "drill"
KEYS = {"alice": "the-key-of-alice", "bob": "the-key-of-bob"}
_PATIENCE_S = 200
_TOKENS = 90

_WORDS = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{6}$"}, "minItems": 4, "maxItems": 4}
_SCHEMA = {"type": "object", "properties": {"words": _WORDS}, "required": ["words"], "additionalProperties": False}
_NOTE = {"name": "note", "parameters": _SCHEMA, "strict": True}
_CHAT_TOOLS = [{"type": "function", "function": _NOTE}]
_RESPONSE_TOOLS = [{"type": "function", **_NOTE}]
_MESSAGE_TOOLS = [{"name": "note", "input_schema": _SCHEMA, "strict": True}]
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
_THOUGHT = {"thinking_token_budget": 60}
_FIELDS = {
    "chat": {
        "thought": _THOUGHT,
        "tool": {"tools": _CHAT_TOOLS},
        "forced-tool": {"tools": _CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        "grammar": {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": _SCHEMA}}},
        "n": {"n": 3, "logprobs": True, "top_logprobs": 2},
    },
    "completions": {
        "logprobs": {"logprobs": 2, "bad_words": ["e", "ab"], "stop": ["zebra", "e!?"], **_PENALTIES},
        "grammar": {"guided_regex": "([a-z]{3}[0-9]){20}", "n": 2},
    },
    "responses": {
        "thought": _THOUGHT,
        "tool": {"tools": _RESPONSE_TOOLS},
        "grammar": {"text": {"format": {"type": "json_schema", "name": "words", "schema": _SCHEMA}}},
    },
    "messages": {
        "thought": {"thinking": {"type": "enabled", "budget_tokens": 60}},
        "tool": {"tools": _MESSAGE_TOOLS},
    },
    "grpc": {
        "thought": {"thinking_token_budget": 40, "regex": "[a-z]{30}"},
        "tool": {"tools": _CHAT_TOOLS, "stream_tool_calls": True},
        "n": {"n": 2, "logprobs": 1, "prompt_logprobs": 0, **_PENALTIES},
    },
}

_UNREPEATABLE = {"id", "item_id", "call_id", "request_id", "created", "created_at", "completed_at"}
_OF_THE_CACHE = {"cached_tokens", "cache_read_input_tokens", "input_tokens"}
_IN_EACH_EVENT = {"object", "model", "type", "index", "output_index", "content_index", "summary_index"}
_IN_EACH_EVENT |= {"seed", "weights_id", "system_fingerprint"}
_IGNORED = _UNREPEATABLE | _OF_THE_CACHE | _IN_EACH_EVENT | {"sequence_number"}


class Call(NamedTuple):
    api: str
    feature: str
    is_stream: bool
    tenant: str
    seed: int

    @property
    def prompt(self) -> str:
        """Several blocks long, so that a move has pages to restore."""
        text = "".join(random.Random(self.seed).choices("abcdefgh ", k=150))
        return f"{text} Think." if self.feature == "thought" else text


def every_call() -> list[Call]:
    kinds = [(api, feature, is_stream) for api in _FIELDS for feature in _FIELDS[api] for is_stream in (True, False)]
    tenants = itertools.cycle(["alice", "bob", "bob", "alice"])
    return [Call(*kind, next(tenants), seed) for seed, kind in enumerate(kinds)]


class Caller:
    """One tenant's clients of a gateway or of a replica."""

    def __init__(self, server, tenant):
        url, options = f"http://{server.address('http')}", {"max_retries": 0, "timeout": _PATIENCE_S}
        options["api_key"] = KEYS[tenant]
        self._openai = openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
        )
        self._anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        )
        self._grpc = Client(server.address("grpc"), api_key=KEYS[tenant], failover_s=0)

    def close(self):
        for client in self._openai, self._anthropic, self._grpc:
            client.close()

    def answer(self, call, request_id, cache_salt):
        fields = {"seed": call.seed, "temperature": 1, "cache_salt": cache_salt, **_FIELDS[call.api][call.feature]}
        messages = [{"role": "user", "content": call.prompt}]
        if call.api == "grpc":
            send = self._grpc.stream if call.is_stream else self._grpc.generate
            reply = send(messages, max_tokens=_TOKENS, request_id=request_id, timeout_s=_PATIENCE_S, **fields)
            parts = reply if call.is_stream else [reply]
            return fold(MessageToDict(part, preserving_proto_field_name=True) for part in parts)

        options = {"model": MODEL, "stream": call.is_stream, "extra_headers": {"X-Request-Id": request_id}}
        if call.api in ("chat", "completions"):
            fields["return_token_ids"] = True
            options |= {"stream_options": {"include_usage": True}} if call.is_stream else {}
        options["extra_body"] = fields
        match call.api:
            case "chat":
                reply = self._openai.chat.completions.create(messages=messages, max_tokens=_TOKENS, **options)
            case "completions":
                reply = self._openai.completions.create(prompt=call.prompt, max_tokens=_TOKENS, **options)
            case "responses":
                reply = self._openai.responses.create(input=messages, max_output_tokens=_TOKENS, **options)
            case "messages":
                reply = self._anthropic.messages.create(messages=messages, max_tokens=_TOKENS, **options)
        return fold(event.to_dict(warnings=False) for event in (reply if call.is_stream else [reply]))


def fold(events) -> dict[str, Any]:
    """All that the events say, in a form that does not depend on how many tokens each of them has.

    Each field's values are joined in order, so a gap or a repeat in any field shows.
    """
    found = defaultdict(list)

    def add(value, path):
        if isinstance(value, dict):
            place = [value[name] for name in ("type", "index", "output_index") if value.get(name) is not None]
            for name in value.keys() - _IGNORED:
                add(value[name], (*path, *place, name))
        elif isinstance(value, list):
            for item in value:
                add(item, path)
        elif value is not None and value != "":
            found[path].append(value)

    for event in events:
        add(event, ())
    return {
        "/".join(map(str, path)): "".join(values) if all(isinstance(value, str) for value in values) else values
        for path, values in found.items()
    }
