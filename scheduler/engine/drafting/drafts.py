"""Asks the ranks' drafter for guesses, and keeps each sequence's until the next step.

The drafter's cache is a few *lanes* on the ranks. Whatever a lane lacks or has wrong costs only right guesses.
"""

import bisect
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from phalanx.protos import BLOCK_SIZE, MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch, Chunk
from phalanx.scheduler.engine.drafting.chances import Chances
from phalanx.scheduler.engine.drafting.payoff import Payoff
from phalanx.scheduler.engine.guesser import Guess
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.speculation_settings import SpeculationSettings

_CATCH_UP_TOKENS = 512
_SHORTEST_CONTEXT = 32
_SHORTEST_REPLY = 8
"""With fewer tokens left to write, a sequence cannot repay a new lane."""
_LONG_COPY = 5
"""With this many guesses from its own text, a sequence is likely to go on copying, and needs no drafts."""
_MOST_FAULTS = 2
_STEPS_TO_CLEAR = 256
"""Crashes are no longer held against a drafter that has since worked for this many steps."""
_FIRST_REST = 4096
"""The steps for which a drafter rests after more than _MOST_FAULTS crashes. Each further crash doubles them."""


class LaneLimits(NamedTuple):
    lanes: int
    tokens: int
    is_head: bool
    vocab_size: int


class _LeftText(NamedTuple):
    """What a head's free lane still holds."""

    first: int
    keys: list[bytes]
    """The prefix cache's keys of its blocks, from the one that has position `first`."""

    def shared_with(self, sequence: Sequence) -> int:
        """The position up to which it is also the sequence's text, as far as the prefix cache supplied that. Or 0."""
        blocks, key = (
            range(self.first // BLOCK_SIZE, (sequence.cached_tokens or 0) // BLOCK_SIZE),
            sequence.prefix_keys.key,
        )
        same = bisect.bisect(
            range(min(len(blocks), len(self.keys))), False, key=lambda at: self.keys[at] != key(blocks[at])
        )
        return (blocks.start + same) * BLOCK_SIZE if same else 0


@dataclass
class _Lane:
    number: int
    first: int = -1
    """The position of the first token that the lane was given, or -1 if it still holds another sequence's text."""
    told: int = 0
    """The position up to which it has been given the text."""
    inherited: _LeftText | None = None
    """For a head's new lane, what an earlier sequence has left in it."""
    saved: float = 0
    """The plain steps that its guesses have saved since it last began again."""
    run: pb.Drafts.Run | None = None
    """Its last guesses, until they have been compared with the text."""


def _load_of(batch: Batch) -> Hashable | None:
    """None unless the step only decodes."""
    for sequence, start, stop, samples, _ in batch.chunks:
        if not samples or stop - start - len(batch.guesses.get(sequence, ())) > 1:
            return None
    return len(batch), (sum(batch.context_lens) // 1024).bit_length()


def _show(entry: pb.Drafting.Entry, lane: _Lane, chunk: Chunk) -> None:
    """Has a head follow the chunk."""
    sequence = chunk.sequence
    entry.next_token_id = 0 if chunk.samples else sequence.token_range(chunk.stop, chunk.stop + 1)[0]
    if lane.first < 0:
        entry.is_new, lane.first = True, chunk.start
        if lane.inherited and (shared := lane.inherited.shared_with(sequence)):
            # A position is paired with the token after it, which for the last is not shared.
            entry.kept_until, lane.first, lane.inherited = shared - 1, lane.inherited.first, None


class Drafts:
    def __init__(self, settings: SpeculationSettings) -> None:
        self.limits: LaneLimits | None = None
        """None unless this epoch's ranks have a drafter."""
        self._settings = settings
        self._lanes: dict[Sequence, _Lane] = {}
        self._left: dict[int, _LeftText] = {}
        """By lane, the longest free first. A head cannot read a prefix hit, because no hidden states are cached."""
        self._payoff = Payoff(is_head=False)
        self._chances = Chances(), Chances()
        """For greedy sequences, and for the rest."""
        self._faults: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._ended: WeakSet[Sequence] = WeakSet()
        """Those whose length has been noted. One that has ended may also be in the next step."""
        self._crashes = self._worked_steps = self._rest_steps = 0

    @property
    def is_active(self) -> bool:
        return bool(self.limits and not self._rest_steps and (self._payoff.is_paying or not self._settings.adaptive))

    def open_epoch(self, limits: LaneLimits | None) -> None:
        self.limits, self._lanes, self._left, self._payoff = limits, {}, {}, Payoff(bool(limits and limits.is_head))

    def blame(self, batches: list[Batch]) -> None:
        """The drafter may be what a sequence keeps crashing, or what all do, and they can do without it."""
        if not (drafted := {sequence for batch in batches for sequence in batch.lanes}):
            return
        for sequence in drafted:
            self._faults[sequence] = self._faults.get(sequence, 0) + 1
        self._crashes, self._worked_steps = self._crashes + 1 if self._worked_steps < _STEPS_TO_CLEAR else 1, 0
        if self._crashes > _MOST_FAULTS:
            self._rest_steps = _FIRST_REST << (self._crashes - _MOST_FAULTS - 1)

    def free_lanes(self) -> None:
        """Frees those of sequences that have ended or been preempted."""
        for sequence in [sequence for sequence in self._lanes if not sequence.cache]:
            lane = self._lanes.pop(sequence)
            if self.limits and self.limits.is_head and not sequence.shares_nothing:
                first = max(lane.first, lane.told - self.limits.tokens)
                blocks = range(first // BLOCK_SIZE, lane.told // BLOCK_SIZE)
                self._left[lane.number] = _LeftText(first, list(map(sequence.prefix_keys.key, blocks)))

    def guess(self, sequence: Sequence, most: int, running: int) -> Guess:
        """Those of the drafter's guesses that are worth checking."""
        tokens, gain = array("i"), 0.0
        run = lane.run if (lane := self._lanes.get(sequence)) else None
        if self.limits and run and run.position == sequence.length and not sequence.pending:
            price = self._payoff.guess_price(running) if self._settings.adaptive else 0
            for token, chance in zip(run.token_ids, self._chances_of(sequence).of_run(run.confidences), strict=False):
                is_of_use = 0 <= token < self.limits.vocab_size and token not in sequence.end_token_ids
                if len(tokens) >= most or chance < price or not is_of_use:
                    break
                tokens.append(token)
                gain += chance
        return Guess(tokens, gain)

    def ask(self, step: pb.StepRequest, batch: Batch, running: int, spare_tokens: int) -> None:
        """Adds the drafter's work to a step whose batch is final."""
        if not (self.limits and self.is_active) or running > self.limits.lanes:
            return
        load, adapts = _load_of(batch), self._settings.adaptive
        most = min(self._settings.most_guesses, spare_tokens // running - 1, MAX_GUESSING_STEP - 1)
        if adapts:
            # Steps go on without the drafter until there is a plain step to compare with.
            if load is not None and not self._payoff.knows(load):
                return
            requests = ((len(each.output), each.request) for each, *_ in batch.entries())
            self._payoff.lend((written, request.max_len - len(request.prompt)) for written, request in requests)
            most = min(most, self._payoff.affordable_guesses(running))
        if load is None:
            most = 0
        least_confidence = 1.0
        for index, chunk in enumerate(batch):
            sequence, chances = chunk.sequence, self._chances_of(chunk.sequence)
            # The step that samples a first token must not wait for the drafter.
            is_first = not sequence.output and sequence.pending < 2
            wanted = 0 if is_first else min(most, sequence.room_for_guesses - sequence.pending)
            if adapts:
                is_copying = sequence not in batch.drafted and len(batch.guesses.get(sequence, ())) >= _LONG_COPY
                wanted = 0 if is_copying else min(wanted, chances.longest_run)
            if not ((wanted > 0 or self.limits.is_head) and (lane := self._lane_for(chunk, self.limits))):
                continue
            if chunk.start > sequence.length and not self.limits.is_head:
                batch.stays_single = True
                continue
            entry = step.drafting.entries.add(sequence=index, lane=lane.number, most_guesses=max(wanted, 0))
            if self.limits.is_head:
                _show(entry, lane, chunk)
            else:
                self._tell(entry, lane, chunk, self.limits, running)
            batch.lanes.append(sequence)
            batch.awaits_drafts |= wanted > 0
            least_confidence = min(least_confidence, chances.least_confidence(self._payoff.pass_price(running)))
        if batch.lanes:
            step.drafting.least_confidence = least_confidence if adapts else 0
            step.drafting.catch_up_tokens = _CATCH_UP_TOKENS

    def on_commit(self, batch: Batch, drafts: pb.Drafts) -> None:
        """Scores the last guesses against the new tokens, whether or not a step tried them, and keeps the next."""
        self._worked_steps += bool(drafts.passes)
        for sequence in batch.sampled if self.limits and len(batch) <= self.limits.lanes else ():
            if sequence.finished and sequence.length < sequence.request.max_len and sequence not in self._ended:
                self._ended.add(sequence)
                self._payoff.on_reply(len(sequence.output))
        for sequence, lane in self._lanes.items():
            if (run := lane.run) and run.position < sequence.length:
                lane.run, written = None, sequence.token_range(run.position, sequence.length)
                for token, guess, confidence in zip(written, run.token_ids, run.confidences, strict=False):
                    self._chances_of(sequence).learn(confidence, token == guess)
                    if token != guess:
                        break
        for sequence, run in zip(batch.lanes, drafts.runs, strict=False):
            if sequence in self._lanes and run.position == sequence.length:
                lane = self._lanes[sequence]
                lane.run, lane.told = run, max(lane.told, run.position - 1)

    def on_timed(self, batch: Batch, drafts: pb.Drafts, took_s: float, steps: int = 1) -> None:
        """Takes the time of a step or a run, from the answer before its own, or from its sending if that was later."""
        if not (self.limits and batch):
            return
        self._rest_steps = max(self._rest_steps - steps, 0)
        payoff, cost, model_s = self._payoff, 0.0, max(took_s - drafts.seconds, 0)
        if len(batch) <= self.limits.lanes and (load := _load_of(batch)) is not None:
            guesses = sum(map(len, batch.guesses.values()))
            if batch.awaits_drafts or batch.drafted:
                share = sum(len(batch.guesses[each]) for each in batch.drafted) / guesses if guesses else 1
                cost = share * payoff.on_check(load, model_s, guesses)
            elif not (guesses or batch.lanes or batch.stays_single):
                payoff.on_plain_step(load, model_s, steps)
        cost += payoff.on_drafts(drafts)
        for sequence, right in batch.drafted.items():
            if lane := self._lanes.get(sequence):
                lane.saved += right / len(batch) - cost / len(batch.drafted)
        payoff.settle(took_s, sum(batch.drafted.values()) / len(batch), cost, steps)

    def _chances_of(self, sequence: Sequence) -> Chances:
        return self._chances[sequence.request.sampling.temperature > 0]

    def _lane_for(self, chunk: Chunk, limits: LaneLimits) -> _Lane | None:
        sequence = chunk.sequence
        # An image's tokens need not be in the vocabulary.
        if sequence.shares_nothing or chunk.start < sequence.request.images_end:
            return None
        if lane := self._lanes.get(sequence):
            return lane
        if self._faults.get(sequence, 0) >= _MOST_FAULTS:
            return None
        if self._settings.adaptive:
            # A head follows only as much of the end of a prompt as can be paid for.
            is_dear = sequence.length - chunk.start > max(self._payoff.affordable_tokens, _SHORTEST_CONTEXT)
            is_short = sequence.request.max_len - sequence.length < _SHORTEST_REPLY
            if is_short or is_dear or sequence.length - chunk.stop >= limits.tokens or not self._payoff.affords_lane:
                return None
        self.free_lanes()
        empty = sorted(set(range(limits.lanes)).difference(self._left, (lane.number for lane in self._lanes.values())))
        shared = {number: text.shared_with(sequence) for number, text in self._left.items()}
        number = max((*empty, *shared), key=lambda number: shared.get(number, 0))
        return self._lanes.setdefault(sequence, _Lane(number, inherited=self._left.pop(number, None)))

    def _tell(self, entry: pb.Drafting.Entry, lane: _Lane, chunk: Chunk, limits: LaneLimits, running: int) -> None:
        """Gives a draft model as much of the text as can be paid for, and more once its guesses have saved enough."""
        sequence, start, payoff = chunk.sequence, chunk.start, self._payoff
        # A lane that began full would have to forget some of its text at once.
        earliest = since = max(start - limits.tokens * 3 // 4, sequence.request.images_end)
        if self._settings.adaptive:
            since = max(earliest, start - max(payoff.affordable_tokens // running, _SHORTEST_CONTEXT))
        longer = max(earliest, start - 4 * (start - lane.first))
        if lane.first < 0 or since > lane.told:
            entry.is_new = True
        elif 4 * (lane.first - longer) > start - longer and payoff.tokens_for(lane.saved / 2) >= start - longer:
            entry.is_new, since = True, longer
            payoff.prepay(start - longer)
        else:
            since = min(lane.told, start)
        if entry.is_new:
            lane.first, lane.saved = since, 0
        entry.earlier_token_ids, lane.told = sequence.token_range(since, start).tobytes(), start
