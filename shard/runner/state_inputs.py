"""Turns the states that a step names into tensors."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.kernels.recurrent import StateLayout
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Destination, Staging


class NamedStates(NamedTuple):
    """Sequences past the end of `sources` start from zeros. So padding and made-up inputs touch no state."""

    sources: Sequence[int] = ()
    stores: Sequence[tuple[int, int]] = ()
    """Pairs of a row and a state."""


class StateInputs:
    """One buffer on the device that every step's sources and stores are copied into."""

    def __init__(self, limits: pb.Slice, num_states: int, device: torch.device) -> None:
        self._num_states, self._most_sequences = num_states, limits.max_num_seqs
        self._buffer = Destination(limits.max_num_seqs + limits.max_num_batched_tokens, device)

    def read(self, step: pb.StepRequest, query_lens: Sequence[int], context_lens: Sequence[int]) -> list[NamedStates]:
        """The states of the step, or of each step of a run."""
        sources, pairs, count = array("i", step.state_sources), array("i", step.state_stores), len(query_lens)
        if not step.run.steps:
            return [self._check(step, sources, pairs, query_lens, context_lens)]
        if len(pairs) % 2 or pairs[::2] != array("i", range(step.run.steps * count)):
            raise ValueError(f"Step {step.step} is a run, and must store one state for each row, in order.")
        named = []
        for index in range(step.run.steps):
            own = pairs[2 * index * count : 2 * (index + 1) * count]
            own[::2] = array("i", range(count))
            named.append(self._check(step, sources, own, query_lens, [length + index for length in context_lens]))
            sources = own[1::2]
        return named

    def _check(
        self,
        step: pb.StepRequest,
        sources: Sequence[int],
        pairs: Sequence[int],
        query_lens: Sequence[int],
        context_lens: Sequence[int],
    ) -> NamedStates:
        """Kernels trust `StateLayout`'s rules. A step that broke one would spoil a state with no sign."""
        rows, stored, ends = pairs[::2], pairs[1::2], list(accumulate(query_lens))
        if len(sources) != len(query_lens) or len(rows) != len(stored):
            raise ValueError(f"Step {step.step} needs a source state for each sequence, and a state for each store.")
        if not (
            -1 <= min(sources) <= max(sources) < self._num_states
            and (not pairs or (min(pairs) >= 0 and max(rows) < ends[-1] and max(stored) < self._num_states))
        ):
            raise ValueError(f"Step {step.step} has a state or its row out of range.")
        if not len(set(rows)) == len(set(stored)) == len(rows):
            raise ValueError(f"Step {step.step} stores a row or a state twice.")
        writers = {state: bisect_right(ends, row) for row, state in zip(rows, stored, strict=True)}
        for sequence, source in enumerate(sources):
            if writers.get(source, sequence) != sequence:
                raise ValueError(f"Step {step.step} stores state {source} for one sequence and reads it for another.")
            # The scheduler's steps count from 1. The rank's own steps start from zeros at any position.
            if step.step and (source < 0) != (query_lens[sequence] == context_lens[sequence]):
                raise ValueError(f"Step {step.step} must give a sequence a source state unless it is at position 0.")
        return NamedStates(sources, list(zip(rows, stored, strict=True)))

    def write(self, named: NamedStates, tokens: int, staging: Staging) -> None:
        """`tokens` counts the padding too."""
        values = array("i", [-1]) * (self._most_sequences + tokens)
        values[: len(named.sources)] = array("i", named.sources)
        for row, state in named.stores:
            values[self._most_sequences + row] = state
        staging.write(values, self._buffer)

    def layout(self, query_starts: Tensor, tokens: int) -> StateLayout:
        """Views of what `write` fills, at the same addresses for every step."""
        buffer, start = self._buffer.tensor, self._most_sequences
        return StateLayout(query_starts, buffer[: len(query_starts) - 1], buffer[start : start + tokens])
