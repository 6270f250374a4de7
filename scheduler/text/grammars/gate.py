"""Lets a model think before its grammar holds."""

from collections.abc import Sequence
from typing import Literal

from phalanx.scheduler.request import Limits
from phalanx.scheduler.text.grammars.guides import Mask
from phalanx.scheduler.text.grammars.masks import Bits, Guiding
from phalanx.scheduler.text.replies.reasoning import Prelude
from phalanx.scheduler.text.tokenizer import Tokenizer

Stage = Literal["thinking", "guided", "free"]
Paths = dict[tuple[int, ...], Stage]
"""Runs of tokens, one of which must come next, each with the stage that it leads to."""


class Gates:
    """What the gates of one call share."""

    def __init__(self, prelude: Prelude, tokenizer: Tokenizer, limits: Limits) -> None:
        def path(text: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(text, add_special_tokens=False))

        self.prelude, self.tokenizer, self.bits = prelude, tokenizer, Bits(limits.vocab_size)
        self.opening = path(prelude.opening)
        self.after_thought: Paths = {path(text): "free" for text in prelude.to_calls}
        self.after_thought[path(prelude.to_answer)] = "guided"
        # A reply that ended in its thought would not match the grammar.
        self.masks = {"thinking": self.bits.pack(self.bits.everything & ~self.bits.of(limits.eos_token_ids))}
        self.masks["free"] = self.bits.pack(self.bits.everything)


class Gate:
    """Its state is a function of the tokens so far, so a stream can be resumed."""

    def __init__(self, shared: Gates, guide: Guiding) -> None:
        self._shared, self._guide = shared, guide
        self._stage: Stage = "thinking"
        self._paths: Paths = {shared.opening: "thinking"} if shared.opening else {}
        if not shared.prelude.closing:
            self._take(shared.after_thought)
        self._may_skip = bool(shared.opening) and shared.prelude.is_optional
        self._tail = ""

    async def advance(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> Mask:
        bits = self._shared.bits
        if self._may_skip:
            first, answers = self._shared.opening[0], bits.unpack((await self._guide.advance([])).bits)
            if not token_ids:
                return Mask(bits.pack(answers | 1 << first), False)
            self._may_skip = False
            # If the tag is several tokens, its first may also begin an answer.
            if token_ids[0] != first or (len(self._shared.opening) > 1 and answers >> first & 1):
                self._stage, self._paths = "guided", {}
        guided = [token_id for token_id in token_ids if not self._passes(token_id)]
        if self._paths:
            return Mask(bits.pack(bits.of(path[0] for path in self._paths)), False)
        if self._stage == "guided":
            return await self._guide.advance(guided, guesses)
        mask, tail, later = self._shared.masks[self._stage], self._tail, []
        for guess in guesses:
            if self._shared.prelude.closing in (tail := tail + self._shared.tokenizer.decode([guess])):
                break
            later.append((guess, mask))
        return Mask(mask, False, later)

    def close(self) -> None:
        self._guide.close()

    def _passes(self, token_id: int) -> bool:
        """Whether the token comes before the grammar, or in its place."""
        closing = self._shared.prelude.closing
        if self._paths:
            self._take({path[1:]: stage for path, stage in self._paths.items() if path[0] == token_id})
        elif self._stage == "guided":
            return False
        elif self._stage == "thinking":
            # By its text, as the reader finds it: a model can also spell a tag out.
            self._tail = self._tail[-len(closing) :] + self._shared.tokenizer.backend.decode([token_id], False)
            if closing in self._tail:
                self._tail = ""
                self._take(self._shared.after_thought)
        return True

    def _take(self, paths: Paths) -> None:
        self._paths = paths
        # Only a resumed stream can be on no path.
        if not paths or () in paths:
            self._stage, self._paths = paths.get((), "guided"), {}
