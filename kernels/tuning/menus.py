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


class _Asked(BaseException):
    """Ends an op at its pick. It is no Exception, so that no back end catches it."""


class Menus:
    """Back ends ask this for a kernel in each call of a hot op."""

    def __init__(self, avoided: Collection[str]) -> None:
        self.choices: Choices = {}
        self.offers: dict[Case, Sequence[Candidate]] = {}
        """The candidates of each case that has been asked for."""
        self.last_asked: tuple[Case, int] | None = None
        self.passed_over: dict[str, str] = {}
        """The paths of candidates that failed, and why. Unlike avoided paths, they do not turn replays off."""
        self._avoided = avoided
        self._forced_case: Case | None = None
        self._is_probing = False
        self._forced: Candidate | None = None

    def pick(self, case: Case, size: int, offer: Callable[[], Sequence[Candidate]]) -> Candidate:
        """`size` is usually the tokens. It comes from shapes alone, so that every replay of a graph has the same.

        `offer` is called once for each case, and leaves out what this machine lacks. Its first candidate is the
        default: it takes every size, is batch-invariant where the back end is, and the self-check answers for it.
        """
        if (offered := self.offers.get(case)) is None:
            offered = self.offers[case] = offer()
        self.last_asked = case, size
        if self._is_probing:
            raise _Asked
        if self._forced and (self._forced_case is None or (case == self._forced_case and size in self._forced.sizes)):
            return self._forced
        if not (ranges := self.choices.get(str(case))):
            return offered[0]
        name = next((name for largest, name in ranges if size <= largest), ranges[-1][1])
        return next((each for each in offered if each.name == name and self.allows(case, each, size)), offered[0])

    def allows(self, case: Case, candidate: Candidate, size: int) -> bool:
        path = case.path(candidate)
        return size in candidate.sizes and path not in self._avoided and path not in self.passed_over

    def probe(self, call: Callable[[], object]) -> tuple[Case, int] | None:
        """The first case and size that a call asks for. The call ends there, so no candidate is compiled or run."""
        self.last_asked, self._is_probing = None, True
        try:
            with contextlib.suppress(_Asked):
                call()
        finally:
            self._is_probing = False
        return self.last_asked

    @contextlib.contextmanager
    def forcing(self, candidate: Candidate, case: Case | None = None) -> Iterator[None]:
        """For checking and timing an op. With a case, other cases and sizes that it cannot take are left alone."""
        self._forced, self._forced_case = candidate, case
        try:
            yield
        finally:
            self._forced = None
