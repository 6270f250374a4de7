"""A step computes with one set of weights. So while requests are open on two sets, the sets take turns."""

from collections.abc import Iterable, Mapping

from phalanx.scheduler.engine.sequence import Sequence


class WeightTurns:
    """Sets are known by their ids. A request with an empty id runs on the current set."""

    def __init__(self) -> None:
        self.current = ""
        self._numbers: dict[str, int] = {}
        """The number that the ranks know each loaded set by. While it is empty, every id stands for set 0."""
        self._open: dict[str, int] = {}
        """How many sequences each set has open. The set whose turn is next comes first."""

    def load(self, numbers: Mapping[str, int], current: str) -> None:
        self.current, self._numbers = current, {**numbers, "": numbers[current]}

    def is_loaded(self, weights_id: str) -> bool:
        return weights_id in self._numbers or not self._numbers

    def number_of(self, weights_id: str) -> int:
        return self._numbers[weights_id] if self._numbers else 0

    def in_use(self, step_numbers: Iterable[int]) -> set[str]:
        """The sets of open sequences, and those that have these numbers."""
        numbers = set(step_numbers)
        of_steps = (weights_id for weights_id, number in self._numbers.items() if number in numbers)
        return {weights_id or self.current for weights_id in (*self._open, *of_steps)}

    def in_turn(self) -> list[str]:
        """The loaded sets that have open sequences, the one that has waited longest first."""
        return [weights_id for weights_id in self._open if self.is_loaded(weights_id)]

    def end_turn(self, weights_id: str) -> None:
        self._open[weights_id] = self._open.pop(weights_id)

    def arrive(self, sequence: Sequence) -> None:
        weights_id = sequence.request.weights_id
        self._open[weights_id] = self._open.get(weights_id, 0) + 1

    def leave(self, sequence: Sequence) -> None:
        self._open[weights_id := sequence.request.weights_id] -= 1
        if not self._open[weights_id]:
            del self._open[weights_id]
