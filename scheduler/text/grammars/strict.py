"""Holds a strict tool's arguments to its schema, in a call that the model chooses to make.

No grammar is involved until the reply's parser meets the name of a strict tool. Only that tool's schema is then
compiled, so a request with many large tools costs no more than one with a few.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.host.logs import log
from phalanx.scheduler.sampling import Constraint
from phalanx.scheduler.text.grammars.guides import Guide, Mask
from phalanx.scheduler.text.grammars.masks import Bits, Guiding, unmasked
from phalanx.scheduler.text.grammars.tracker import Tracker
from phalanx.scheduler.text.replies.plan import NO_ARGUMENTS
from phalanx.scheduler.text.replies.reader import Expected, Syntax

_AFTER_ARGUMENTS, _AFTER_THE_REST = frozenset("}>"), frozenset('{}">]')
"""Arguments in JSON or XML end at one of the first characters, and all else that a grammar holds begins or ends at one
of the second."""


class StrictTools:
    """What the completions of one call share."""

    def __init__(self, schemas: Mapping[str, Any], bits: Bits) -> None:
        self.bits = bits
        self._schemas = schemas
        self._constraints: dict[tuple[str, Syntax], Constraint] = {}

    def constraint(self, expected: Expected) -> Constraint:
        if (key := (expected.tool, expected.syntax)) not in self._constraints:
            schema = self._schemas.get(expected.tool) or NO_ARGUMENTS
            self._constraints[key] = Constraint("arguments", json.dumps({"syntax": expected.syntax, "schema": schema}))
        return self._constraints[key]


class StrictCalls:
    """Its state is a function of the tokens so far, so a stream can be resumed."""

    def __init__(
        self, shared: StrictTools, tracker: Tracker, new_guide: Callable[[Constraint], Guide], outer: Guiding | None
    ) -> None:
        """`outer` is the request's own constraint, which holds as well."""
        self._shared, self._tracker, self._new_guide, self._outer = shared, tracker, new_guide, outer
        self._expected: Expected | None = None
        self._guide: Guide | None = None

    async def advance(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> Mask:
        unseen: list[int | str] = []
        for token_id in token_ids:
            self._tracker.add(token_id)
            unseen.append(token_id)
            for expected in self._tracker.reader.take_expected():
                # Arguments that began and ended within one token had no mask, so they are checked now.
                if expected.is_open or expected.is_whole:
                    await self._begin(expected)
                    unseen = []
        if self._expected and not self._expected.is_open:
            self._end()
        guesses = list(itertools.takewhile(self._keeps_the_place, guesses))
        own = await self._guide.advance(unseen, guesses) if self._guide else unmasked(guesses)
        return self._both(own, await self._outer.advance(token_ids, guesses)) if self._outer else own

    def close(self) -> None:
        self._end()
        if self._outer:
            self._outer.close()

    async def _begin(self, expected: Expected) -> None:
        self._end()
        try:
            self._expected, self._guide = expected, self._new_guide(self._shared.constraint(expected))
            await self._guide.advance([])
        except InvalidRequestError as error:
            log.warning("Cannot hold a call to its strict tool's schema", tool=expected.tool, reason=str(error))
            return self._end()
        try:
            await self._guide.advance([expected.head] if expected.head else [])
        except InvalidRequestError:
            self._end()
            if expected.tool:
                raise InvalidRequestError(
                    f"The model began a call to the strict tool {expected.tool} with a token that its schema rules "
                    "out; try again with another seed.",
                    "tools",
                ) from None

    def _end(self) -> None:
        if self._guide:
            self._guide.close()
        self._expected = self._guide = None

    def _keeps_the_place(self, guess: int) -> bool:
        """A parser cannot be copied, so the mask after a guess is known only if that guess cannot change grammars."""
        piece, expected = self._tracker.tokenizer.piece(guess), self._expected
        if piece is None or self._tracker.reader.may_name_tool:
            return False
        if expected and expected.syntax == "python":
            return ")" not in piece
        return (_AFTER_ARGUMENTS if expected and expected.tool else _AFTER_THE_REST).isdisjoint(piece)

    def _both(self, own: Mask, outer: Mask) -> Mask:
        bits = self._shared.bits

        def join(ours: bytes, theirs: bytes) -> bytes:
            # Where each grammar allows only its own way to split the same text into tokens, the schema's wins.
            common = bits.unpack(ours) & bits.unpack(theirs)
            return bits.pack(common) if common else ours or theirs

        pairs = zip(own.after_guesses, outer.after_guesses, strict=False)
        later = [(guess, join(ours, theirs)) for (guess, ours), (_, theirs) in pairs]
        return Mask(join(own.bits, outer.bits), own.was_slow or outer.was_slow, later)
