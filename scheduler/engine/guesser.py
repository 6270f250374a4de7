"""Guesses that a sequence will go on as it did after an earlier place with the same last tokens."""

from array import array
from typing import NamedTuple

from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.speculation_settings import SpeculationSettings

_WINDOW = 32_768
"""How many tokens back the search looks. A search runs on the event loop, and takes about 4 ns a token."""
_FIRST_CHANCES = (0.15, 0.3, 0.5, 0.75, 0.9)
"""The chance that a match of 1, 2, 4, 8 or 16 tokens predicts the next token, before a sequence has any history."""
_LEARNING_RATE = 1 / 8
_LEAST_CHANCE = 0.25
"""The chance that a guess and all before it are right, below which the guess is not worth computing."""
_SHARE_RATE, _MOST_SHARE = 1 / 12, 0.5
"""The cap makes a long copy forgotten soon after it ends."""


class Guess(NamedTuple):
    tokens: "array[int]"
    gain: float
    """How many of them are expected to be right."""


class Guesser:
    """Scores its match against every new token, whether or not a step tried the guess, so learning costs no step."""

    def __init__(self, sequence: Sequence, settings: SpeculationSettings) -> None:
        self._sequence, self._settings = sequence, settings
        self._known = sequence.length
        # An image's tokens are never written, and need not even be in the vocabulary.
        self._tokens = sequence.token_range(max(self._known - _WINDOW, sequence.request.images_end), self._known)
        self._chances = list(_FIRST_CHANCES)
        self.foreseen = 0.0
        """The share of recent tokens that it guessed, or would have guessed if it had been asked."""
        self._source, self._matched = self._search()
        """The last `matched` tokens also come just before `source`."""

    def guess(self, most: int) -> Guess:
        self._catch_up()
        tokens, guessed, chance, gain = self._tokens, array("i"), 1.0, 0.0
        while self._matched and len(guessed) < most:
            if (chance := chance * self._chances[_kind(self._matched + len(guessed))]) < _LEAST_CHANCE:
                break
            # A repetition runs on into its own guesses.
            place = self._source + len(guessed)
            guessed.append(tokens[place] if place < len(tokens) else guessed[place - len(tokens)])
            gain += chance
        return Guess(guessed, gain)

    def _catch_up(self) -> None:
        length, tokens = self._sequence.length, self._tokens
        for token in self._sequence.token_range(self._known, length):
            holds = self._matched and tokens[self._source] == token
            kind = _kind(self._matched)
            was_foreseen = holds and self._chances[kind] >= _LEAST_CHANCE
            self.foreseen = min(self.foreseen + (was_foreseen - self.foreseen) * _SHARE_RATE, _MOST_SHARE)
            if self._matched:
                self._chances[kind] += (holds - self._chances[kind]) * _LEARNING_RATE
            tokens.append(token)
            self._source, self._matched = (self._source + 1, self._matched + 1) if holds else self._search()
        self._known = length

    def _search(self) -> tuple[int, int]:
        """The latest of the longest matches. Each try goes on back from the last, so the text is read once."""
        first = max(len(self._tokens) - _WINDOW, 0)
        text, found = self._tokens[first:].tobytes(), (0, 0)
        end = len(text) - 4
        for length in range(self._settings.shortest_match, self._settings.longest_match + 1):
            start = text.rfind(text[-4 * length :], 0, end)
            # Bytes that match across tokens are too rare to search past.
            if start < 0 or start % 4:
                break
            end = start + 4 * length
            found = first + end // 4, length
        return found


def _kind(matched: int) -> int:
    return min(matched.bit_length(), len(_FIRST_CHANCES)) - 1
