"""allowed_token_ids and bad_words, which are masks like a grammar's."""

from collections.abc import Sequence

from phalanx.errors import InvalidRequestError, require
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.grammars.guides import Mask
from phalanx.scheduler.text.grammars.masks import Bits, Guiding
from phalanx.scheduler.text.tokenizer import Tokenizer

_LONGEST_WORD = 64


class Sieves:
    """What the sieves of one call share."""

    def __init__(self, sampling: Sampling, tokenizer: Tokenizer, limits: Limits) -> None:
        self.bits = bits = Bits(limits.vocab_size)
        self.endings: dict[tuple[int, ...], list[int]] = {}
        """The last tokens of words, by those before them."""
        for word in sampling.bad_words:
            for form in (word.lstrip(), f" {word.lstrip()}"):
                token_ids = tokenizer.encode(form, add_special_tokens=False)
                count, rule = len(token_ids), f"from 1 to {_LONGEST_WORD}"
                require(1 <= count <= _LONGEST_WORD, "The number of tokens in one of bad_words", count, rule)
                self.endings.setdefault(tuple(token_ids[:-1]), []).append(token_ids[-1])
        self.allowed = bits.of(sampling.allowed_token_ids) if sampling.allowed_token_ids else bits.everything
        self.allowed &= ~bits.of(self.endings.pop((), ()))
        if not self.allowed:
            raise InvalidRequestError("bad_words leaves no token that is allowed.", "bad_words")
        self.packed = bits.pack(self.allowed)
        self.lengths = set(map(len, self.endings))


class Sieve:
    """Where it would leave no token, it gives way: to the grammar if there is one, and else to allowed_token_ids."""

    def __init__(self, shared: Sieves, guide: Guiding | None) -> None:
        self._shared, self._guide = shared, guide
        self._last: list[int] = []

    async def advance(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> Mask:
        self._last = [*self._last, *token_ids][-_LONGEST_WORD:]
        if not self._guide:
            masks = [self._sift(None, guesses[:count]) for count in range(len(guesses) + 1)]
            return Mask(masks[0], False, list(zip(guesses, masks[1:], strict=True)))
        bits, was_slow, later = await self._guide.advance(token_ids, guesses)
        later = [(guess, self._sift(mask, guesses[: count + 1])) for count, (guess, mask) in enumerate(later)]
        return Mask(self._sift(bits, ()), was_slow, later)

    def close(self) -> None:
        if self._guide:
            self._guide.close()

    def _sift(self, of_grammar: bytes | None, guessed: Sequence[int]) -> bytes:
        shared, last = self._shared, (*self._last, *guessed)
        banned = [token_id for length in shared.lengths for token_id in shared.endings.get(last[-length:], ())]
        if not (banned or of_grammar):
            return shared.packed
        left = shared.allowed & ~shared.bits.of(banned) & (shared.bits.unpack(of_grammar) if of_grammar else -1)
        return shared.bits.pack(left) if left else of_grammar or shared.packed
