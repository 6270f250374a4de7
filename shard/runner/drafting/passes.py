"""A drafter's forward passes over its own cache, with their replays."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE, MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.context import StepContext
from phalanx.shard.runner.drafting.drafter import Drafter
from phalanx.shard.runner.graph_sizes import DraftSize, Size, graph_sizes
from phalanx.shard.runner.inputs import SPARE_BLOCKS, InputBuffer, Inputs
from phalanx.shard.runner.replays import Eager
from phalanx.shard.runner.state_inputs import StateInputs

_STATES_EACH = 2
"""A lane has the state after its text, and one that its guesses advance. Right guesses are then computed again."""
_NO_SAMPLES = torch.zeros(0, dtype=torch.int32, device="cpu")


class Stint(NamedTuple):
    """What one pass computes in one lane."""

    lane: int
    start: int
    token_ids: Sequence[int]
    samples: bool
    guess: int = 0
    """Which of the step's guesses its token is, from 1. 0 for known text."""


def lane_bytes(limits: pb.Slice, plan: CachePlan, state_bytes: int) -> int:
    """The size of a drafter's whole cache on one rank. `limits` is from `drafter_slice`."""
    blocks = limits.max_num_seqs * _blocks_each(limits, plan) + SPARE_BLOCKS
    return blocks * plan.block_bytes + _STATES_EACH * limits.max_num_seqs * state_bytes


def draft_sizes(limits: pb.Slice, prefill: bool) -> list[Size]:
    """Only a pass that catches up or follows a prefill has more tokens than these."""
    tokens = min(limits.max_num_batched_tokens, MAX_GUESSING_STEP)
    short = pb.Slice(max_num_seqs=limits.max_num_seqs, max_num_batched_tokens=tokens)
    return [DraftSize(*size) for size in graph_sizes(short, prefill)]


def _blocks_each(limits: pb.Slice, plan: CachePlan) -> int:
    return -(-limits.max_model_len // BLOCK_SIZE) * plan.groups


class Passes:
    """Each lane owns a fixed run of blocks, so no pass can read another sequence's keys."""

    def __init__(self, drafter: Drafter, model: Architecture, limits: pb.Slice, ops: Ops, is_head: bool) -> None:
        self._drafter, self._ops, self._group = drafter, ops, Group()
        self._input_size = model.embedding_rows + model.added_rows
        plan, lanes, device = drafter.cache_plan, limits.max_num_seqs, ops.device
        blocks, self._entry_bytes = lanes * _blocks_each(limits, plan), 4 * plan.groups
        self._tables = [table.tobytes() for table in np.arange(blocks, dtype="<i4").reshape(lanes, -1)]
        self.cache = CacheStore(plan, ops, blocks + SPARE_BLOCKS)
        self.states, named = None, None
        if drafter.state_specs:
            self.states = StateStore(drafter.state_specs, device, _STATES_EACH * lanes)
            named = StateInputs(limits, _STATES_EACH * lanes, device)
        input_size = max(self._input_size, limits.vocab_size)
        self.inputs = InputBuffer(limits, blocks, device, drafter.rope, input_size, plan.groups, named)
        shape = limits.max_num_batched_tokens, model.hidden_size
        self._hidden = torch.zeros(shape, dtype=ops.activation_dtype, device=device) if is_head else None
        """A head's input, which keeps its address for replays."""
        self.replays = Eager(self.forward)

    def join(self, group: Group, replays: Eager) -> None:
        self._group, self.replays = group, replays

    def leave(self) -> None:
        self.replays.destroy()
        self.join(Group(), Eager(self.forward))

    def use(self, weights: int, drafter: Drafter) -> None:
        self._drafter = drafter
        self.inputs.use(weights, drafter.rope)

    def give(self, hidden: Tensor, rows: Sequence[int], staging: Staging) -> None:
        """For a head: the next pass pairs its tokens with these rows."""
        assert self._hidden is not None
        torch.index_select(hidden, 0, staging.upload(np.array(rows, np.int32)), out=self._hidden[: len(rows)])

    def run(self, stints: Sequence[Stint], staging: Staging) -> tuple[Tensor | None, Tensor]:
        """For the stints that sample: a head's last states, and on rank 0 the logits. Both last until the next pass."""
        step = self._step(stints)
        inputs = self.inputs.fill(step, _NO_SAMPLES, staging, self.replays.padding(step))
        if self._hidden is None:
            return None, self.replays.run(inputs, inputs.sampled_rows, self._logits, staging)
        hidden = self.replays.run(inputs, inputs.sampled_rows, lambda hidden: hidden, staging)
        return hidden, self._logits(hidden)

    def forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        context = StepContext(self._ops, self._group, self.cache, inputs.layouts, self.states, inputs.states)
        hidden = None if self._hidden is None else self._hidden[: len(inputs.token_ids)]
        return self._drafter.forward(inputs.token_ids, hidden, context, rows)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._drafter.logits(hidden, self._group)

    def _step(self, stints: Sequence[Stint]) -> pb.StepRequest:
        lengths = [len(stint.token_ids) for stint in stints]
        ends = [stint.start + length for stint, length in zip(stints, lengths, strict=True)]
        tables = (
            self._tables[stint.lane][: self._entry_bytes * -(-end // BLOCK_SIZE)]
            for stint, end in zip(stints, ends, strict=True)
        )
        # A draft model may lack the served model's last tokens, such as those that stand for images.
        tokens = [token if token < self._input_size else 0 for stint in stints for token in stint.token_ids]
        step = pb.StepRequest(
            token_ids=array("i", tokens).tobytes(),
            query_lens=array("i", lengths).tobytes(),
            context_lens=array("i", ends).tobytes(),
            block_tables=b"".join(tables),
            sampled=array("i", [index for index, stint in enumerate(stints) if stint.samples]).tobytes(),
        )
        if self.states:
            sources, stores = array("i"), array("i")
            for stint, end in zip(stints, accumulate(lengths), strict=True):
                sources.append(_STATES_EACH * stint.lane + (stint.guess > 1) if stint.start else -1)
                stores.extend((end - 1, _STATES_EACH * stint.lane + (stint.guess > 0)))
            step.state_sources, step.state_stores = sources.tobytes(), stores.tobytes()
        return step
