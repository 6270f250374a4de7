"""Deltas as a response, or as the events that build one."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from phalanx.scheduler.api.http.blocks import Block, BlockReply, Events, Json
from phalanx.scheduler.api.http.encoding import encode
from phalanx.scheduler.api.http.errors import error_body
from phalanx.scheduler.api.http.responses.tools import SEARCH, Offer, input_of, object_of
from phalanx.scheduler.frontend.frontend import Call
from phalanx.scheduler.frontend.output import Delta

_STREAMS = {"thought": "reasoning_text", "text": "output_text", "function": "function_call_arguments"}
_PREFIXES = {"thought": "rs", "text": "msg", "function": "fc", "custom": "ctc", SEARCH: "tsc"}


class ResponsesReply(BlockReply):
    def __init__(
        self, call: Call, is_stream: bool, model: str, offers: Sequence[Offer], echoed: Json, echoed_cost: int
    ) -> None:
        super().__init__(is_stream)
        self._offers = {offer.function.name: offer for offer in offers}
        self._head = {"id": f"resp_{call.id}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= echoed | {"store": False, "previous_response_id": None, "error": None}
        self._echoed_cost = echoed_cost
        self._items: list[Json] = []
        self._numbers = itertools.count()
        # Clients key their own stores by an item's id, so it cannot follow a request id, which may repeat.
        self._nonce = secrets.token_hex(12)

    def cost(self, delta: Delta) -> int:
        return super().cost(delta) + self._echoed_cost * (not self._has_begun or bool(delta.finish_reason))

    def error_event(self, error: Exception) -> str:
        said = error_body(error)["error"]
        failure = {"code": "invalid_prompt" if said["code"] == 400 else "server_error", "message": said["message"]}
        failed = self._response("failed") | {"error": failure}
        # OpenAI's SDK raises on an event that has an error of its own.
        events = (
            {"type": "error", **failure, "param": None, "error": said},
            {"type": "response.failed", "response": failed},
        )
        return "".join(map(self._frame, events))

    def _frame(self, event: Json, to_json: Callable[[Any], str] = encode) -> str:
        return super()._frame(event | {"sequence_number": next(self._numbers)}, to_json)

    def _begin(self, delta: Delta) -> Events:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def _open(self, block: Block) -> Events:
        yield {
            "type": "response.output_item.added",
            "output_index": block.place,
            "item": self._item(block, "in_progress"),
        }
        if block.first.kind != "call":
            yield self._event("content_part.added", block, part=_content(block))

    def _extend(self, block: Block, text: str) -> Events:
        if stream := _STREAMS.get(self._kind(block)):
            yield self._event(f"{stream}.delta", block, delta=text)

    def _close(self, block: Block, is_cut: bool) -> Events:
        match kind := self._kind(block):
            case "function":
                name = self._offers[block.first.name].name
                yield self._event(f"{_STREAMS[kind]}.done", block, name=name, arguments=block.text)
            case "custom":
                # The model writes the input inside JSON arguments, so it is sent once they are complete.
                text = input_of(block.text)
                yield self._event("custom_tool_call_input.delta", block, delta=text)
                yield self._event("custom_tool_call_input.done", block, input=text)
            case "thought" | "text":
                yield self._event(f"{_STREAMS[kind]}.done", block, text=block.text)
                yield self._event("content_part.done", block, part=_content(block))
        self._items.append(item := self._item(block, "incomplete" if is_cut else "completed"))
        yield {"type": "response.output_item.done", "output_index": block.place, "item": item}

    def _end(self, delta: Delta) -> Events:
        body = self._body(delta)
        yield {"type": f"response.{body['status']}", "response": body}

    def _body(self, delta: Delta) -> Json:
        prompt, is_cut = len(delta.request.prompt), delta.finish_reason == "length"
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": delta.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": delta.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": delta.reasoning_tokens},
            "total_tokens": prompt + delta.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        return self._response("incomplete" if is_cut else "completed") | {"usage": usage, "incomplete_details": details}

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self._items[:], "usage": None, "incomplete_details": None}

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        fields |= {} if block.first.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {"type": f"response.{kind}", "item_id": self._id(block), "output_index": block.place, **fields}

    def _item(self, block: Block, status: str) -> Json:
        item, first = {"id": self._id(block), "status": status}, block.first
        if first.kind == "call":
            return _call(self._offers[first.name], block.text) | item | {"call_id": first.id}
        own = {"type": "message", "role": "assistant"} if first.kind == "text" else {"type": "reasoning", "summary": []}
        return {**own, **item, "content": [] if status == "in_progress" else [_content(block)]}

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[self._kind(block)]}_{self._nonce}{block.place:02}"

    def _kind(self, block: Block) -> str:
        """A call's kind is the type of its tool."""
        return self._offers[block.first.name].type if block.first.kind == "call" else block.first.kind


def _call(offer: Offer, arguments: str) -> Json:
    if offer.type == SEARCH:
        return {"type": "tool_search_call", "execution": "client", "arguments": object_of(arguments)}
    names = {"name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
    if offer.type == "custom":
        return {"type": "custom_tool_call", **names, "input": input_of(arguments)}
    return {"type": "function_call", **names, "arguments": arguments}


def _content(block: Block) -> Json:
    rest: Json = {"annotations": [], "logprobs": []} if block.first.kind == "text" else {}
    return {"type": _STREAMS[block.first.kind], "text": block.text, **rest}
