"""What one step, or one run of steps, computes."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple

from phalanx.scheduler.engine.sequence import Sequence


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool
    scored: range


@dataclass
class Batch:
    """A *follower* is a sequence in plain decode: it computes only the token that the previous step samples.

    Nearly every entry is a follower, so followers are kept as columns, which Python goes through several times faster.
    """

    followers: list[Sequence] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)
    """The length of each follower's context, with the last token that is computed."""
    chunks: list[Chunk] = field(default_factory=list)
    """All other entries. In the step they come after the followers."""
    guesses: "dict[Sequence, array[int]]" = field(default_factory=dict)
    """The draft tokens at the end of each sequence's chunk. A step that has any has no followers."""
    drafted: dict[Sequence, int] = field(default_factory=dict)
    """The sequences whose guesses are the drafter's, each with the number that proved right."""
    lanes: list[Sequence] = field(default_factory=list)
    """The sequences that the step names to the drafter, in order."""
    awaits_drafts: bool = False
    """Whether the step asks the drafter for guesses."""
    stays_single: bool = False
    """Whether the drafter waits for the tokens of a run, so that this step must not be another."""
    pooled: list[Chunk] = field(default_factory=list)
    """The chunks that the ranks answer with running sums or a finished vector."""
    steps: int = 1
    """More than 1 for a run, all of whose entries are followers. Lengths and samples below are its first step's."""

    def __len__(self) -> int:
        return len(self.followers) + len(self.chunks)

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk._make, self.entries())

    def entries(self) -> Iterator[tuple[Sequence, int, int, bool, range]]:
        """The fields of each chunk, as plain tuples, which cost far less to make."""
        starts = [stop - self.steps for stop in self.stops]
        return chain(zip(self.followers, starts, self.stops, repeat(True), repeat(range(0))), self.chunks)

    @property
    def holds_next_step(self) -> bool:
        """Whether the next step depends on this one's answer."""
        return self.awaits_drafts or bool(self.guesses)

    @property
    def only_decodes(self) -> bool:
        """Whether each entry computes one token, and that is not a prompt's."""
        return all(
            samples and stop - 1 == start >= len(sequence.request.prompt)
            for sequence, start, stop, samples, _ in self.chunks
        )

    @property
    def query_lens(self) -> list[int]:
        return [1] * len(self.followers) + [chunk.stop - chunk.start for chunk in self.chunks]

    @property
    def context_lens(self) -> list[int]:
        if later := self.steps - 1:
            return [stop - later for stop in self.stops]
        return self.stops + [chunk.stop for chunk in self.chunks]

    @property
    def tokens(self) -> int:
        return len(self.followers) + sum(chunk.stop - chunk.start for chunk in self.chunks)

    @property
    def sampled(self) -> list[Sequence]:
        """The sequence of each sample."""
        sampled = self.followers + [chunk.sequence for chunk in self.chunks if chunk.samples]
        if self.guesses:
            return [sequence for sequence in sampled for _ in range(1 + len(self.guesses.get(sequence, ())))]
        return sampled
