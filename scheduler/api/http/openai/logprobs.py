"""Log-probabilities in the three shapes that clients know."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from phalanx.protos.shard_pb2 import Logprobs
from phalanx.scheduler.text.tokenizer import Tokenizer

_FLOOR = -9999.0
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class TokenText(NamedTuple):
    data: bytes
    text: str
    """Part of a character is U+FFFD."""
    key: str
    """Part of a character is written as its bytes, so that two such tokens differ."""
    width: int
    """The characters that begin in it."""


class Pieces:
    """What each token stands for in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special_ids = tokenizer.special_ids
        self._tokenizer = tokenizer
        # Some decoders drop the space before a first token.
        self._before = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._skipped = len(tokenizer.decode(self._before))
        self.get = functools.cache(self._make)

    def _make(self, token_id: int) -> TokenText:
        tokenizer = self._tokenizer.backend
        text: str = tokenizer.decode([*self._before, token_id], skip_special_tokens=False)[self._skipped :]
        data, name = text.encode(), tokenizer.id_to_token(token_id) or ""
        if fallback := _FALLBACK_BYTE.fullmatch(name):
            data = bytes.fromhex(fallback[1])
        elif "\ufffd" in text and set(name) <= _BYTE_OF.keys():
            data = bytes(_BYTE_OF[character] for character in name)
        text = data.decode(errors="replace")
        key = text if text.encode() == data else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return TokenText(data, text, key, sum(byte & 0xC0 != 0x80 for byte in data))


class Scores:
    """Writes one request's log-probabilities."""

    def __init__(self, pieces: Pieces, as_ids: bool) -> None:
        self._pieces = pieces
        self._as_ids = as_ids

    def for_chat(self, token_ids: Sequence[int], entries: Sequence[Logprobs]) -> dict[str, Any]:
        def describe(token_id: int, logprob: float) -> dict[str, Any]:
            piece = self._pieces.get(token_id)
            token = f"token_id:{token_id}" if self._as_ids else piece.text
            return {"token": token, "logprob": _finite(logprob), "bytes": list(piece.data)}

        content = [
            {**describe(token_id, entry.logprob), "top_logprobs": [describe(*pair) for pair in _top(entry)]}
            for token_id, entry in zip(token_ids, entries, strict=True)
        ]
        return {"content": content}

    def for_completion(
        self, token_ids: Sequence[int], entries: Sequence[Logprobs | None], offsets: list[int], count: int
    ) -> dict[str, Any]:
        def likeliest(token_id: int, entry: Logprobs) -> dict[str, float]:
            top: dict[str, float] = {}
            for other, logprob in [*_top(entry)[:count], (token_id, entry.logprob)]:
                top.setdefault(self._key(other), _finite(logprob))
            return top

        return {
            "tokens": [self._key(token_id) for token_id in token_ids],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and likeliest(i, entry) for i, entry in zip(token_ids, entries, strict=True)],
            "text_offset": offsets,
        }

    def for_prompt(self, prompt: Sequence[int], entries: Sequence[Logprobs], count: int) -> list[Any]:
        def by_id(token_id: int, entry: Logprobs) -> dict[str, Any]:
            ranked = [(token_id, entry.logprob, entry.rank)]
            ranked += [(*pair, rank) for rank, pair in enumerate(_top(entry)[:count], 1)]
            return {
                str(i): {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._pieces.get(i).text}
                for i, logprob, rank in ranked
            }

        return [None, *(by_id(token_id, entry) for token_id, entry in zip(prompt[1:], entries, strict=True))]

    def prompt_offsets(self, prompt: Iterable[int], text: str) -> list[int]:
        """The tokenizer may have added a start token or a first space, which the text lacks."""
        offsets, offset = [], 0
        for token_id in prompt:
            offsets.append(min(offset, len(text)))
            piece = self._pieces.get(token_id)
            if token_id not in self._pieces.special_ids or text.startswith(piece.text, offset):
                offset += piece.width - (offset == 0 and piece.text[:1] == " " != text[:1])
        return offsets

    def width(self, token_id: int, skip_special_tokens: bool) -> int:
        return 0 if skip_special_tokens and token_id in self._pieces.special_ids else self._pieces.get(token_id).width

    def _key(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._pieces.get(token_id).key


def _top(entry: Logprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))


def _finite(logprob: float) -> float:
    """JSON has neither -inf nor NaN, and both fail the comparison."""
    return min(logprob, 0.0) if logprob > _FLOOR else _FLOOR
