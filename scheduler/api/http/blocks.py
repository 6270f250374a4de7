"""A reply as a run of blocks, which is how both the Responses API and Anthropic's see one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from phalanx.scheduler.api.http.encoding import encode, encode_large
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.text.replies.reader import Part

Json = dict[str, Any]
Events = Iterator[Json]


@dataclass
class Block:
    """A thought, a text or a call."""

    first: Part
    place: int
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply:
    """A whole reply is what its stream would have built, so the two cannot differ."""

    def __init__(self, is_stream: bool) -> None:
        self.is_stream = is_stream
        self._blocks: list[Block] = []
        self._has_begun = False
        self._sent_characters = 0

    def cost(self, delta: Delta) -> int:
        self._sent_characters += (new := sum(len(part.text) for part in delta.parts) or len(delta.text))
        return 40 + len(delta.token_ids) + (self._sent_characters if delta.finish_reason else new) // 16

    def whole(self, deltas: Sequence[Delta]) -> str:
        (delta,) = deltas
        for _ in self._follow(delta):
            pass
        return encode_large(self._body(delta))

    def events(self, delta: Delta, to_json: Callable[[Any], str] = encode) -> str:
        return "".join(self._frame(event, to_json) for event in self._follow(delta))

    def last_event(self) -> str:
        return ""

    def _frame(self, event: Json, to_json: Callable[[Any], str] = encode) -> str:
        return f"event: {event['type']}\ndata: {to_json(event)}\n\n"

    def _follow(self, delta: Delta) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin(delta)
        blocks = self._blocks
        for part in delta.parts or [Part("text", delta.text)] * bool(delta.text):
            if not blocks or (blocks[-1].first.kind, blocks[-1].first.index) != (part.kind, part.index):
                yield from self._close(blocks[-1], is_cut=False) if blocks else ()
                blocks.append(Block(part, len(blocks)))
                yield from self._open(blocks[-1])
            blocks[-1].texts.append(part.text)
            yield from self._extend(blocks[-1], part.text)
        if delta.finish_reason:
            if not blocks:
                blocks.append(Block(Part("text", ""), 0))
                yield from self._open(blocks[-1])
            yield from self._close(blocks[-1], is_cut=delta.finish_reason == "length")
            yield from self._end(delta)

    def _begin(self, delta: Delta) -> Events:
        raise NotImplementedError

    def _open(self, block: Block) -> Events:
        raise NotImplementedError

    def _extend(self, block: Block, text: str) -> Events:
        raise NotImplementedError

    def _close(self, block: Block, is_cut: bool) -> Events:
        raise NotImplementedError

    def _end(self, delta: Delta) -> Events:
        raise NotImplementedError

    def _body(self, delta: Delta) -> Json:
        raise NotImplementedError
