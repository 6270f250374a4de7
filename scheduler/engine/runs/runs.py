"""Turns a step that only decodes into a run, and takes in the run's tokens.

A run's length is fixed when it is sent, so a sequence can stop within it. The ranks go on computing that sequence.
What follows its stop is dropped, and no block that holds any of it reaches the prefix cache.
"""

from collections.abc import Container
from itertools import islice
from typing import NamedTuple

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.budget import MAX_STEP_TOKENS
from phalanx.scheduler.engine.runs.timing import RunTiming
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.step_encoder import StepEncoder

_OVERSHOOTING_SHARE = 8
"""A run may pass the last token of one sequence in this many, or a large batch would hardly ever have a run."""
_MOST_ENDING_TOGETHER, _MOST_END_TOKENS = 16, 64
"""The ranks can end a run once all of its sequences have ended, which a large batch seldom does."""


class Sorted(NamedTuple):
    """A run's result, once the sequences that simply go on have their tokens."""

    outputs: list[tuple[Sequence, list[int]]]
    sampled: list[Sequence]
    token_ids: list[int]
    """The samples of all other sequences, step by step, which must be committed one at a time."""


class Runs:
    def __init__(self, batcher: Batcher, most_steps: int) -> None:
        self.timing = RunTiming()
        self._batcher, self._most_steps = batcher, most_steps

    @property
    def steps(self) -> int:
        """The length of a run that nothing cuts short."""
        return min(self.timing.steps, self._most_steps)

    @property
    def saving(self) -> float:
        """About the share of a step's time that runs would save now."""
        return self.timing.message_share if self.steps > 1 else 0

    def extend(self, batch: Batch, encoder: StepEncoder, max_model_len: int) -> None:
        """Makes a run of a batch that is final and not yet encoded, if nothing needs a step of its own."""
        batcher = self._batcher
        steps = min(self.steps, batcher.groups.step_tokens, MAX_STEP_TOKENS // len(batch))
        if steps < 2 or batcher.waiting_count or batch.guesses or batch.lanes or batch.stays_single:
            return
        # A sequence that was in the last step has nothing to restore.
        if not (batch.only_decodes and all(encoder.shards_hold(chunk.sequence)[0] for chunk in batch.chunks)):
            return
        sequences = batch.sampled
        left_out = set(batcher.running).difference(sequences) if len(sequences) < batcher.running_count else ()
        if any(each.wanted < each.run_limit for each in left_out):
            return
        steps = _fit_limits(sequences, steps, max_model_len)
        if steps > 1 and (steps := batcher.reserve_run(sequences, steps)) > 1:
            batch.stops = [sequence.schedule_run(steps) for sequence in sequences]
            batch.followers, batch.chunks, batch.steps = sequences, [], steps

    def commit(self, batch: Batch, token_ids: list[int], stale: Container[Sequence]) -> Sorted:
        count, outputs, others = len(batch), [], []
        missing, is_finite = batch.steps - len(token_ids) // count, min(token_ids) >= 0
        for index, sequence in enumerate(batch.followers):
            if missing and sequence not in stale:
                sequence.cut_run(batch.stops[index] - missing)
            own = token_ids[index::count]
            if sequence.wants_logprobs or sequence in stale or not (is_finite and sequence.commit_all(own)):
                others.append(index)
            else:
                outputs.append((sequence, own))
        places = [first + index for first in range(0, len(token_ids), count) for index in others]
        return Sorted(outputs, [batch.followers[at % count] for at in places], [token_ids[at] for at in places])

    def publish(self, batch: Batch) -> None:
        """Offers the blocks that a committed run has filled to the prefix cache. Their keys needed its tokens."""
        for sequence in batch.followers if batch.steps > 1 else ():
            if sequence.cache and sequence.length // BLOCK_SIZE > sequence.cache.published:
                self._batcher.publish(sequence)


def describe_run(step: pb.StepRequest, batch: Batch) -> None:
    step.run.steps = batch.steps
    if len(sequences := batch.followers) <= _MOST_ENDING_TOGETHER:
        some = islice(sequences[0].end_token_ids, _MOST_END_TOKENS)
        step.run.end_token_ids.extend(end for end in some if all(end in each.end_token_ids for each in sequences))


def _fit_limits(sequences: list[Sequence], steps: int, max_model_len: int) -> int:
    """The sequences have been scheduled for the first step."""
    ending = []
    for sequence in sequences:
        start = sequence.scheduled
        if min(sequence.run_limit, sequence.masked_from) - start < steps or not sequence.is_plain:
            steps = min(steps, sequence.room_to_run(max_model_len))
            ending.append(sequence.run_limit - start)
    if len(ending) > (spared := len(sequences) // _OVERSHOOTING_SHARE):
        return min(steps, sorted(ending)[spared])
    return steps
