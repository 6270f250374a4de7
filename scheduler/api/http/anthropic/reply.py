"""Deltas as one of Anthropic's messages, or as the events that build one."""

import contextlib

from phalanx.scheduler.api.http.blocks import Block, BlockReply, Events, Json
from phalanx.scheduler.api.http.errors import anthropic_error_body
from phalanx.scheduler.frontend.frontend import Call
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.text.replies.reader import decode_json, encode_json

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply(BlockReply):
    def __init__(self, call: Call, is_stream: bool, model: str) -> None:
        super().__init__(is_stream)
        self._head = {"id": f"msg_{call.id}", "type": "message", "role": "assistant", "model": model}

    def error_event(self, error: Exception) -> str:
        return self._frame(anthropic_error_body(error))

    def _begin(self, delta: Delta) -> Events:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message | {"usage": _usage(delta) | {"output_tokens": 0}}}

    def _open(self, block: Block) -> Events:
        yield {"type": "content_block_start", "index": block.place, "content_block": _content(block)}

    def _extend(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.first.kind]
        yield {"type": "content_block_delta", "index": block.place, "delta": {"type": kind, key: text}}

    def _close(self, block: Block, is_cut: bool) -> Events:
        yield {"type": "content_block_stop", "index": block.place}

    def _end(self, delta: Delta) -> Events:
        yield {"type": "message_delta", "delta": _stop(delta), "usage": _usage(delta)}
        yield {"type": "message_stop"}

    def _body(self, delta: Delta) -> Json:
        return self._head | {"content": list(map(_content, self._blocks)), **_stop(delta), "usage": _usage(delta)}


def _content(block: Block) -> Json:
    if block.first.kind == "call":
        return {"type": "tool_use", "id": block.first.id, "name": block.first.name, "input": _input(block.text)}
    if block.first.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """It must be an object, so arguments that are cut short or malformed are wrapped in one."""
    with contextlib.suppress(ValueError, RecursionError):
        encode_json(value := decode_json(arguments or "{}"))
        return value
    return {"INVALID_JSON": arguments}


def _stop(delta: Delta) -> Json:
    if delta.finish_reason == "stop" and isinstance(delta.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
    return {"stop_reason": _STOP_REASONS[delta.finish_reason], "stop_sequence": None}


def _usage(delta: Delta) -> Json:
    """Cached tokens are counted apart from the rest of the input."""
    return {
        "input_tokens": len(delta.request.prompt) - delta.cached_tokens,
        "cache_read_input_tokens": delta.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": delta.completion_tokens,
    }
