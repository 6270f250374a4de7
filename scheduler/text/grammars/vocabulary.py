"""The model's tokens, as llguidance must see them."""

import llguidance
from llguidance import LLTokenizer


class Vocabulary:
    """Has only the tokens that the model can sample, and never takes text for a special token.

    Where a grammar leaves no choice of text, llguidance allows just the tokens that the tokenizer gives for it. So
    those must spell that text exactly.
    """

    def __init__(self, serialized: str, size: int, eos_token_ids: list[int]) -> None:
        self._whole = whole = LLTokenizer(serialized, eos_token=eos_token_ids)
        self.size = size
        self.eos_token_id, self.bos_token_id = eos_token_ids[0], None
        known = range(min(size, whole.vocab_size))
        self.tokens = [whole.decode_bytes([i]) for i in known] + [b""] * (size - len(known))
        self.special_token_ids = [i for i in known if whole.is_special_token(i) and len(self.tokens[i]) > 1]
        self.special_ids = {self.tokens[i].decode(errors="replace"): i for i in self.special_token_ids}
        self._not_text = {*self.special_token_ids, *range(size, whole.vocab_size)}
        self.tokenizer = LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=eos_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        token_ids = self._whole.tokenize_bytes(text)
        # A normaliser can change the text, and an added token can swallow the spaces around it.
        if self._whole.decode_bytes(token_ids) != text:
            token_ids = self._whole.greedy_tokenize(text.decode())
        return [piece for token_id in token_ids for piece in self._as_text(token_id)]

    def token_ids(self, output: list[int | str]) -> list[int]:
        """Output is tokens, or text where a grammar begins in the middle of one."""
        return [
            i for part in output for i in (self.tokenizer.greedy_tokenize(part) if isinstance(part, str) else [part])
        ]

    def _as_text(self, token_id: int) -> list[int]:
        if token_id not in self._not_text:
            return [token_id]
        return self.tokenizer.greedy_tokenize(self._whole.decode_str([token_id]))
