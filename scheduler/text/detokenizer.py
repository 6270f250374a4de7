"""Tokens to text, as they come."""

from collections.abc import Collection, Sequence
from typing import Any

from phalanx.scheduler.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_LONGEST_WINDOW = 64


class Detokenizer:
    """Gives whole characters only. A token's text can depend on those before it, so a short window is decoded."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._window: list[int] = []
        tail = [token_id for token_id in prompt[-8:] if token_id not in tokenizer.special_ids]
        for length in range(1, len(tail) + 1):
            if (decoded := self._decode(tail[-length:])) and _INCOMPLETE not in decoded:
                self._window = tail[-length:]
                break
        self._context = len(self._window)
        """Tokens of the window that are there only as context."""
        self._given = 0
        """Characters of the window's text that have been given out, if it has more than context."""

    def add(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        if len(self._window) == self._context:
            if self._context and (piece := self._tokenizer.pieces.get(token_id) or self._tokenizer.piece(token_id)):
                self._window, self._context = [token_id], 1
                return piece
            self._given = len(self._decode(self._window))
        self._window.append(token_id)
        decoded = self._decode(self._window)
        # A run of bytes that are not UTF-8 must not grow the window for ever.
        whole = decoded if len(self._window) > _LONGEST_WINDOW else decoded.rstrip(_INCOMPLETE)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if whole == decoded:
            del self._window[: self._context]
            self._context = len(self._window)
        return new

    def extend(self, token_ids: Sequence[int]) -> str:
        """The same text as `add` gives for each token. Most tokens always add the same text, which is looked up."""
        if token_ids and len(self._window) == self._context != 0 and self._hidden.isdisjoint(token_ids):
            pieces: list[Any] = list(map(self._tokenizer.pieces.get, token_ids))
            if all(pieces):
                self._window, self._context = [token_ids[-1]], 1
                return "".join(pieces)
        return "".join(map(self.add, token_ids))

    def _decode(self, token_ids: list[int]) -> str:
        decoded: str = self._tokenizer.backend.decode(token_ids, skip_special_tokens=False)
        return decoded


def hidden_ids(tokenizer: Tokenizer, markers: Collection[str], skips_special: bool) -> frozenset[int]:
    """The tokens that add no text. A reader must see its markers, even if they are special."""
    hidden = tokenizer.special_ids if skips_special else frozenset()
    return hidden.difference(map(tokenizer.backend.token_to_id, markers)) if markers else hidden
