"""Reads what a sampled step asks of the drafter, and finds how far each of its sequences has got."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from phalanx.protos import MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb


@dataclass
class Ask:
    """One entry of `Drafting`, and the guesses that answer it."""

    entry: pb.Drafting.Entry
    first: int
    """The position of the sequence's first token in the step."""
    first_row: int
    tokens: list[int]
    """Its text from there on: the step's tokens without the wrong guesses, and then the last sample that counts."""
    samples: range = range(0)
    """Its samples that count."""
    untallied: int = 0
    """How many of the last of `tokens` the step's tallies for penalties lack."""
    most: int = 0
    guesses: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Of the first guess."""
        return self.first + len(self.tokens)


def read_asks(step: pb.StepRequest, tokens: Sequence[int], samples: Sequence[int], lanes: int) -> list[Ask]:
    """`tokens` are the step's, with references to earlier samples resolved."""
    entries, sampled, sent = step.drafting.entries, array("i", step.sampled), array("i", step.token_ids)
    starts, context_lens = [0, *accumulate(array("i", step.query_lens))], array("i", step.context_lens)
    if not len(entries) == len({each.lane for each in entries}) == len({each.sequence for each in entries}):
        raise ValueError(f"Step {step.step} drafts twice in a lane or for a sequence.")
    asks = []
    for entry in entries:
        count = sampled.count(entry.sequence)
        if entry.lane >= lanes or entry.sequence >= len(context_lens):
            raise ValueError(f"Step {step.step} drafts for a lane or a sequence out of range.")
        if entry.most_guesses >= (MAX_GUESSING_STEP if count else 1):
            raise ValueError(f"Step {step.step} asks for more guesses than a sequence can have.")
        start, stop = starts[entry.sequence : entry.sequence + 2]
        ask = Ask(entry, context_lens[entry.sequence] - (stop - start), start, list(tokens[start:stop]))
        if len(entry.earlier_token_ids) > 4 * ask.first:
            raise ValueError(f"Step {step.step} gives a lane tokens from before its sequence.")
        if count:
            first, guesses, right = sampled.index(entry.sequence), stop - count + 1, 0
            while right < count - 1 and samples[first + right] == tokens[guesses + right]:
                right += 1
            ask.tokens[guesses + right - start :] = [samples[first + right]]
            ask.samples, ask.untallied = range(first, first + right + 1), right + 1 + (sent[guesses - 1] < 0)
        asks.append(ask)
    return asks
