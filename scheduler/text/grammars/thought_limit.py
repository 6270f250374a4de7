"""Closes a model's thought once it has spent its budget of tokens."""

from collections.abc import Collection, Sequence

from phalanx.scheduler.text.grammars.guides import Mask
from phalanx.scheduler.text.grammars.masks import Bits, Guiding, unmasked
from phalanx.scheduler.text.grammars.tracker import Tracker


class ThoughtLimit:
    """Its state is a function of the tokens so far, so a stream can be resumed."""

    def __init__(
        self, budget: int, closings: Collection[tuple[int, ...]], tracker: Tracker, bits: Bits, guide: Guiding | None
    ) -> None:
        """One of `closings` is forced, token by token, after `budget` tokens of thought."""
        self._left, self._closings = budget, closings
        self._tracker, self._bits, self._guide = tracker, bits, guide
        self._paths: Collection[tuple[int, ...]] = ()
        """What remains of the closings, while one is being forced."""
        self._has_ended = False
        self._close_if_spent()

    @property
    def is_over(self) -> bool:
        """Whether no later token needs a mask."""
        return self._has_ended and not self._guide

    async def advance(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> Mask:
        for token_id in token_ids:
            if not self._has_ended:
                self._add(token_id)
        if not self._has_ended:
            # Each guess may be a token of thought, and the mask after the budget's last token is a forced one.
            guesses = guesses[: max(self._left - 1, 0)]
        mask = await self._guide.advance(token_ids, guesses) if self._guide else unmasked(guesses)
        if self._paths:
            return Mask(self._bits.pack(self._bits.of(path[0] for path in self._paths)), False)
        return mask

    def close(self) -> None:
        if self._guide:
            self._guide.close()

    def _add(self, token_id: int) -> None:
        self._left -= self._tracker.reader.is_in_thought
        self._tracker.add(token_id)
        # Only a resumed stream can leave every path before its end.
        self._paths = [path[1:] for path in self._paths if path[0] == token_id and len(path) > 1]
        self._close_if_spent()
        self._has_ended = self._tracker.reader.is_in_answer and not self._paths

    def _close_if_spent(self) -> None:
        if self._left <= 0 and self._tracker.reader.is_in_thought and not self._paths:
            self._paths = self._closings
