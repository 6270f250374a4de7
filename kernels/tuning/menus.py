"""The kernels that can run an op at one shape, and which of them is in use for each size."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

_ANY_SIZE = range(2**62)


@dataclass(frozen=True)
class Candidate:
    """One way to run an op. All candidates of a case read the same layout, so a choice never needs a new load."""

    name: str
    """It is stored with the choice, so it changes whenever the meaning of its settings does."""
    run: Callable[..., Tensor]
    """Takes the op's own arguments. It compiles on first use, never waits for the device, and can be in a graph."""
    invariant: bool = False
    """Whether it is meant to give every row the very bits of the first candidate, in any batch."""
    rounds_inputs: bool = False
    """Whether it rounds activations to FP8, which needs a wider tolerance."""
    sizes: range = _ANY_SIZE
    """The sizes that it can take and could win."""


class Case(NamedTuple):
    """An op at one shape."""

    op: str
    shape: str
    """All that decides which kernel is fastest but the size, for people to read too, such as "4096x14336 fp8"."""

    def __str__(self) -> str:
        return f"{self.op} {self.shape}"

    def path(self, candidate: Candidate) -> str:
        """A candidate that fails at one shape is avoided at all of them."""
        return f"{self.op}/{candidate.name}"


Choices = Mapping[str, Sequence[tuple[int, str]]]
"""By case: rising sizes, each with the candidate for sizes up to it. The last also takes all larger ones."""


class Menus:
    """Back ends ask this for a kernel in each call of a hot op."""

    def __init__(self, avoided: Collection[str]) -> None:
        self.choices: Choices = {}
        self.offers: dict[Case, Sequence[Candidate]] = {}
        """The candidates of each case that has been asked for."""
        self.last_asked: tuple[Case, int] | None = None
        self._avoided = avoided
        self._forced: Candidate | None = None

    def pick(self, case: Case, size: int, offer: Callable[[], Sequence[Candidate]]) -> Candidate:
        """`size` is usually the tokens. It comes from shapes alone, so that every replay of a graph has the same.

        `offer` is called once for each case, and leaves out what this machine lacks. Its first candidate is the
        default: it takes every size, is batch-invariant where the back end is, and the self-check answers for it.
        """
        if (offered := self.offers.get(case)) is None:
            offered = self.offers[case] = offer()
        self.last_asked = case, size
        if self._forced:
            return self._forced
        if not (ranges := self.choices.get(str(case))):
            return offered[0]
        name = next((name for largest, name in ranges if size <= largest), ranges[-1][1])
        usable = (each for each in offered if size in each.sizes and case.path(each) not in self._avoided)
        return next((each for each in usable if each.name == name), offered[0])

    @contextlib.contextmanager
    def forcing(self, candidate: Candidate) -> Iterator[None]:
        """For checking and timing one call of an op."""
        self._forced = candidate
        try:
            yield
        finally:
            self._forced = None
