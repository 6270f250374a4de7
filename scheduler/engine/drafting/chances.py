"""Learns how often a drafter is right at each level of its own confidence."""

import math
from collections.abc import Iterable, Iterator

_LEVELS = 8
_LEARNING_RATE = 1 / 16
_FAINTEST_CHANCE = 0.05


def _level(confidence: float) -> int:
    """Any number has a level, and NaN has the lowest."""
    return int(min(confidence * _LEVELS, _LEVELS - 1)) if confidence > 0 else 0


class Chances:
    def __init__(self) -> None:
        self._by_level = [(level + 1) / (_LEVELS + 1) for level in range(_LEVELS)]
        self._right = self._claimed = 0.6
        """The share of guesses that have been right, and their mean confidence."""

    def learn(self, confidence: float, is_right: bool) -> None:
        """Takes a guess that followed only right ones."""
        level = _level(confidence)
        self._by_level[level] += (is_right - self._by_level[level]) * _LEARNING_RATE
        self._right += (is_right - self._right) * _LEARNING_RATE / 2
        self._claimed += ((level + 0.5) / _LEVELS - self._claimed) * _LEARNING_RATE / 2

    def of_run(self, confidences: Iterable[float]) -> Iterator[float]:
        """The chance that each guess and all before it are right."""
        chance = 1.0
        for confidence in confidences:
            yield (chance := chance * self._by_level[_level(confidence)])

    @property
    def longest_run(self) -> int:
        """Bounds the passes of a drafter that is sure of itself and wrong."""
        return math.ceil(math.log(_FAINTEST_CHANCE) / math.log(min(max(self._right, 0.01), 0.99)))

    def least_confidence(self, price: float) -> float:
        """The product of confidences below which a further guess has less than that chance of counting."""
        right = max(self._right, 0.01)
        # Confidence errs once for each guess so far, and most runs end after about two.
        return min(price / right * (self._claimed / right) ** 2, 1)
