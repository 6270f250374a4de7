"""Speculative decoding: decides when a step also computes *guesses* (draft tokens), and which of its samples count.

Every guessed position is sampled just as it would be in a step of its own. A sample counts only if each sample before
it equals its guess, so guesses change how many steps a sequence takes, and never its tokens.

A guess must follow a token that is known, so a step with guesses is the only one in flight. That costs every sequence a
round trip to the shards, so guesses are made only when they are likely to save more than that.

Guesses come from a sequence's own text, or from the ranks' drafter. Each sequence takes the more promising of the two.
"""

from collections.abc import Callable
from dataclasses import dataclass

from phalanx.protos import MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.budget import StepBudget
from phalanx.scheduler.engine.drafting.drafts import Drafts
from phalanx.scheduler.engine.guesser import Guess, Guesser
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.speculation_settings import SpeculationSettings

_LEAST_GAIN = 0.25
"""The right guesses that a step must expect, on average over its sequences."""
_LEAST_GAIN_OVER_A_RUN = 0.5
"""The same, where the step would otherwise be part of a run, and need no message of its own."""


@dataclass
class Acceptance:
    """Counts since launch, of committed steps."""

    drafts: int
    """The times that a sequence had guesses."""
    guessed: int
    accepted: list[int]
    """The right guesses, counted by their place among a sequence's guesses."""
    drafter_guessed: int = 0
    drafter_accepted: int = 0
    """The drafter's part of those counts. The rest came from the sequences' own text."""
    drafter_s: float = 0
    """The time that the drafter has added to steps."""


class Speculator:
    def __init__(self, batcher: Batcher, settings: SpeculationSettings) -> None:
        self.spare_tokens = 0
        """A step of this many tokens takes hardly longer than a step of one. 0 turns speculation off."""
        self.acceptance = Acceptance(0, 0, [0] * min(settings.most_guesses, MAX_GUESSING_STEP - 1))
        self.new_guesser: Callable[[Sequence, SpeculationSettings], Guesser] = Guesser
        self.drafts = Drafts(settings)
        self._batcher, self._settings = batcher, settings
        self._guessers: dict[Sequence, Guesser] = {}
        self._drafted: set[Sequence] = set()
        """The sequences whose latest guesses are the drafter's."""

    @property
    def _is_loaded(self) -> bool:
        most = min(self.spare_tokens // 2, self._settings.most_sequences)
        return self._batcher.waiting_count > 0 or self._batcher.running_count > most

    def yields_to_runs(self, run_saving: float) -> bool:
        """Whether runs, which save this share of the time, beat single steps, each of which is a chance to guess."""
        guessers = self._guessers.values()
        return sum(guesser.foreseen for guesser in guessers) < run_saving * max(len(guessers), 1)

    def guesses(self, run_saving: float = 0) -> dict[Sequence, Guess]:
        """The guesses that are worth a step. There are none under load."""
        batcher, known, self._guessers = self._batcher, self._guessers, {}
        self._drafted.clear()
        if self.drafts.limits:
            self.drafts.free_lanes()
        if self._is_loaded:
            return {}
        running = batcher.running
        self._guessers = {each: known.get(each) or self.new_guesser(each, self._settings) for each in running}
        if any(each.wanted - each.scheduled > 1 for each in running):
            return {}
        spare = self.spare_tokens - len(running)
        guesses = self._ask(running, spare)
        if sum(len(guess.tokens) for guess in guesses.values()) > spare:
            guesses = self._ask(list(guesses), spare // len(guesses))
        # The round trip has already been paid for a drafter's guesses.
        least = _LEAST_GAIN_OVER_A_RUN if self.yields_to_runs(run_saving) else _LEAST_GAIN
        if self._drafted or sum(guess.gain for guess in guesses.values()) >= least * len(running):
            return guesses
        return {}

    def ask_drafter(self, step: pb.StepRequest, batch: Batch) -> None:
        if self.drafts.limits and not self._is_loaded:
            self.drafts.ask(step, batch, self._batcher.running_count, self.spare_tokens)

    def on_commit(self, batch: Batch, result: pb.StepResponse) -> None:
        if self.drafts.limits:
            self.acceptance.drafter_s += result.drafts.seconds
            self.drafts.on_commit(batch, result.drafts)

    def extend(self, batch: Batch, guesses: dict[Sequence, Guess], budget: StepBudget) -> None:
        """Adds guesses to a batch. No other step may be in flight."""
        for index, chunk in enumerate(batch.chunks):
            sequence = chunk.sequence
            if sequence in guesses and chunk.samples:
                wanted = budget.room_for_guesses(sequence, len(guesses[sequence].tokens))
                if count := self._batcher.reserve(sequence, wanted, batch):
                    batch.chunks[index] = chunk._replace(stop=chunk.stop + count)
                    batch.guesses[sequence] = guesses[sequence].tokens[:count]
                    sequence.schedule_guesses(batch.guesses[sequence])
                    if sequence in self._drafted:
                        batch.drafted[sequence] = 0

    def verify(self, batch: Batch, token_ids: list[int], masked: dict[Sequence, int]) -> list[bool]:
        """Whether each sample counts. A sequence in `masked` had masks for only that many of its samples.

        Each sequence is left as if it had computed only its right guesses. The slots of the rest are written again.
        """
        counts: list[bool] = []
        for chunk in (chunk for chunk in batch.chunks if chunk.samples):
            sequence, right = chunk.sequence, 0
            guessed = batch.guesses.get(sequence, ())
            most = min(len(guessed), masked.get(sequence, MAX_GUESSING_STEP) - 1)
            while right < most and token_ids[len(counts) + right] == guessed[right]:
                self.acceptance.accepted[right] += 1
                right += 1
            counts += [True] * (1 + right) + [False] * (len(guessed) - right)
            if guessed:
                self.acceptance.drafts += 1
                self.acceptance.guessed += len(guessed)
                self._batcher.settle_guesses(sequence, right)
            if sequence in batch.drafted:
                batch.drafted[sequence] = right
                self.acceptance.drafter_guessed += len(guessed)
                self.acceptance.drafter_accepted += right
        return counts

    def _ask(self, sequences: list[Sequence], most: int) -> dict[Sequence, Guess]:
        most = min(most, self._settings.most_guesses)
        guesses = {each: self._guessers[each].guess(min(most, each.room_for_guesses)) for each in sequences}
        self._drafted.clear()
        for each in sequences if self.drafts.limits else ():
            draft = self.drafts.guess(each, min(most, each.room_for_guesses), self._batcher.running_count)
            if draft.tokens and (draft.gain > guesses[each].gain or not self._settings.adaptive):
                guesses[each] = draft
                self._drafted.add(each)
        return {sequence: guess for sequence, guess in guesses.items() if guess.tokens}
