"""Turns a step's message into tensors."""

import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.kernels.ops import Layout
from phalanx.kernels.recurrent import StateLayout
from phalanx.protos import BLOCK_SIZE, MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Destination, Staging
from phalanx.shard.models.adapters.slots import AdapterSlots
from phalanx.shard.models.context import StepAdapters
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.runner.block_tables import Tables
from phalanx.shard.runner.graph_sizes import Size
from phalanx.shard.runner.state_inputs import NamedStates, StateInputs

Ints = npt.NDArray[np.int32]

SPARE_BLOCKS = 2
"""Two blocks follow the scheduler's: one that padding writes to, and one for steps that no request asked for.

All cache groups share them. A layer then overwrites what a layer of another group wrote, which harms no result that is
used: in `made_up` inputs, each layer reads only slots that it has just written.
"""


def ints(packed: "bytes | array[int]") -> Ints:
    return np.frombuffer(packed, "<i4")


def indices(packed: bytes, limit: int) -> Ints:
    """Kernels trust what they are given, and on a GPU one bad index costs the process."""
    values = ints(packed)
    # Read as unsigned, a negative index is a huge one.
    if len(values) and values.view(np.uint32).max() >= limit:
        raise ValueError("A step has an index out of range.")
    return values


def most_samples(limits: pb.Slice) -> int:
    return max(limits.max_num_seqs, MAX_GUESSING_STEP)


def rows_from_end(sampled: Sequence[int]) -> list[int]:
    """For each sample, how many of its sequence's tokens follow the one that it is for."""
    after = [0] * len(sampled)
    if len(set(sampled)) < len(sampled):
        for sample in reversed(range(len(sampled) - 1)):
            after[sample] = after[sample + 1] + 1 if sampled[sample] == sampled[sample + 1] else 0
    return after


def _check_tokens(lowest: int, highest: int, previous: int, vocab_size: int) -> None:
    if lowest < -previous or highest >= vocab_size:
        raise ValueError("A step has a token id out of range.")


def resolve_tokens(token_ids: Ints, previous: Tensor, vocab_size: int, staging: Staging) -> Tensor:
    """Puts the previous step's samples in the places that refer to them, on the device: they may not exist yet."""
    lowest = int(token_ids.min())
    _check_tokens(lowest, int(token_ids.max()), len(previous), vocab_size)
    known = staging.upload(token_ids)
    if lowest >= 0:
        return known
    sources = np.where(token_ids < 0, -1 - token_ids, len(previous) + np.arange(len(token_ids)))
    return torch.cat([previous, known]).index_select(0, staging.upload(sources))


class Variant(NamedTuple):
    """What a recording or a graph depends on beside the shape of its inputs."""

    weights: int = 0
    """The number of the set."""
    has_adapters: bool = False


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # [T]
    layouts: Sequence[Layout]  # one for each cache group
    sampled_rows: Tensor  # [R]
    shape: tuple[int, int, int]
    """T, S and R. Inputs of one shape are at the same addresses, so one capture serves them all.

    The addresses of token_ids, layouts and states do not depend on R.
    """
    slots: list[int]
    """The slots that the step or its whole run writes, apart from padding, for each cache group in turn."""
    tokens: int
    """T, less the padding."""
    padded_to: Size | None
    states: StateLayout | None
    """Only for a model with recurrent layers."""
    variant: Variant
    adapter_slots: Tensor | None
    """[T], with -1 for a token that has no adapter. None if no token has one."""


def step_adapters(slots: AdapterSlots | None, inputs: Inputs) -> StepAdapters | None:
    return StepAdapters(slots.banks, inputs.adapter_slots) if slots and inputs.adapter_slots is not None else None


class _Run(NamedTuple):
    """What the later steps of a run need. All of it is prepared with the first, while that code is in the caches."""

    step: pb.StepRequest
    inputs: Inputs
    layouts: "list[array[int]]"
    """For each step, the start of the layout's buffer. The tables that follow it do not change."""
    states: list[NamedStates]
    places_rope: bool
    """Whether a token's row of RoPE's table can differ from its position."""


class InputBuffer:
    """One buffer on the device that every step's inputs are copied into."""

    def __init__(
        self,
        limits: pb.Slice,
        num_blocks: int,
        device: torch.device,
        rope: RopeTable | None = None,
        input_size: int = 0,
        groups: int = 1,
        states: StateInputs | None = None,
    ) -> None:
        """`input_size` is the input vocabulary's size, if that is larger. `groups` counts the cache groups."""
        self._limits = limits
        self._num_blocks = num_blocks
        self._groups, self._tables = groups, Tables(groups)
        self._rope, self._input_size = rope, input_size or limits.vocab_size
        tables = limits.max_num_seqs * -(-limits.max_model_len // BLOCK_SIZE)
        tokens, sequences = limits.max_num_batched_tokens, limits.max_num_seqs
        self._layout = Destination(tokens + 2 * sequences + 1 + groups * (tokens + sequences + tables), device)
        self._token_ids = Destination(limits.max_num_batched_tokens, device)
        self._sampled_rows = Destination(most_samples(limits), device)
        self._adapter_slots = Destination(tokens if limits.lora.slots else 0, device)
        self._states, self._weights = states, 0
        self._state_layout: StateLayout | None = None
        self._shape, self._longest = (0, 0, 0), 0
        self._views: list[Tensor] = []
        self._layouts: list[Layout] = []
        self._run: _Run | None = None

    @property
    def tables(self) -> bytes:
        """The whole block tables of the last step that was filled in."""
        return self._tables.whole

    def use(self, weights: int, rope: RopeTable) -> None:
        """Names the set of weights that later inputs are for. Each set reads a RoPE table of its own."""
        self._weights, self._rope = weights, rope

    def fill(
        self,
        step: pb.StepRequest,
        previous: Tensor,
        staging: Staging,
        size: Size | None = None,
        pooled: Sequence[int] = (),
    ) -> Inputs:
        """Plain Python, because numpy's many kinds of call would take most of a small step's time. See staging.py.

        The last rows of the `pooled` sequences take the place of the sampled rows.
        """
        # The scheduler's steps count from 1. Only the rank's own steps may use a spare block.
        limits, blocks = self._limits, self._num_blocks + (0 if step.step else SPARE_BLOCKS)
        tables, later = array("i", indices(self._tables.expand(step), blocks).tobytes()), max(step.run.steps - 1, 0)
        token_ids, sampled = array("i", step.token_ids), array("i", pooled or step.sampled)
        query_lens, context_lens = array("i", step.query_lens).tolist(), array("i", step.context_lens).tolist()
        if sampled and not 0 <= min(sampled) <= max(sampled) < len(query_lens):
            raise ValueError("A step has an index out of range.")
        if not (
            0 < len(query_lens) == len(context_lens) <= limits.max_num_seqs
            and len(token_ids) == sum(query_lens) <= limits.max_num_batched_tokens
            and min(query_lens) > 0
            and all(map(operator.le, query_lens, context_lens))
            and max(context_lens) + later <= limits.max_model_len
            and len(tables) == self._groups * sum([-(-(length + later) // BLOCK_SIZE) for length in context_lens])
            and len(sampled) <= most_samples(limits)
            and all(map(operator.lt, rows_from_end(sampled), map(query_lens.__getitem__, sampled)))
            and len(step.rope_lens) in (0, len(step.query_lens))
        ):
            raise ValueError(f"Step {step.step} has a length out of range.")
        if later and not (len(token_ids) == len(query_lens) and sampled.tolist() == list(range(len(query_lens)))):
            raise ValueError(f"Step {step.step} is a run, so each of its sequences must have one token and one sample.")
        named, slots = [], self._read_adapter_slots(step, query_lens)
        if self._states:
            named = self._states.read(step, query_lens, context_lens)
            self._states.write(named[0], size.tokens if size else len(token_ids), staging)
        inputs, layouts = self._write(
            token_ids, query_lens, context_lens, tables, sampled, step, previous, staging, size, slots
        )
        places_rope = bool(self._rope and (self._rope.varies or step.rope_shifts))
        self._run = _Run(step, inputs, layouts, named, places_rope) if later else None
        return inputs

    def advance(self, index: int, samples: Tensor | memoryview, staging: Staging) -> Inputs:
        """Turns the inputs of the last `fill` into those of its run's step `index`, which computes `samples`."""
        assert self._run
        step, inputs, layouts, named, places_rope = self._run
        layout, count = layouts[index], inputs.tokens
        if places_rope:
            layout[:count] = array("i", self._rope_rows(layout[:count].tolist(), [1] * count, step, staging))
        staging.write(layout, self._layout)
        if isinstance(samples, memoryview) or samples.is_cpu:
            staging.write(array("i", samples.tolist()), self._token_ids)
        else:
            inputs.token_ids[:count].copy_(samples)
        if self._states:
            self._states.write(named[index], len(inputs.token_ids), staging)
        return inputs

    def made_up(
        self, size: Size, first_token: int, previous: Tensor, staging: Staging, has_adapters: bool = False
    ) -> Inputs:
        """Inputs for a graph that touch no block or state of the scheduler's, and that the next step does not see.

        All sequences are starts of one short text, so they can share a block. Only one row writes each slot: rows of
        one token can differ in their last bits, and chance would decide which row a later read found.
        """
        longest = min(BLOCK_SIZE, self._limits.max_model_len, size.tokens)
        spans = [range(index % longest, index % longest + 1) for index in range(size.sequences)]
        if size.kind == "prefill":
            spans = [range(longest)] * min(size.tokens // longest, size.sequences)
        token_ids = array("i", [(first_token + p) % self._limits.vocab_size for span in spans for p in span])
        lengths = [len(span) for span in spans], [span.stop for span in spans]
        tables = array("i", [self._num_blocks + 1] * (len(spans) * self._groups))
        if self._states:
            self._states.write(NamedStates(), size.tokens, staging)
        step, slots = pb.StepRequest(), [0] * len(token_ids) if has_adapters else []
        return self._write(token_ids, *lengths, tables, [], step, previous, staging, size, slots, shared=True)[0]

    def _read_adapter_slots(self, step: pb.StepRequest, query_lens: list[int]) -> list[int]:
        """A slot for each token, or none at all if no sequence has an adapter."""
        if not step.adapter_slots:
            return []
        slots, by_token = array("i", step.adapter_slots), []
        if len(slots) != len(query_lens) or not -1 <= min(slots) <= max(slots) < self._limits.lora.slots:
            raise ValueError(f"Step {step.step} has an adapter's slot out of range.")
        for slot, length in zip(slots, query_lens, strict=True) if max(slots) >= 0 else ():
            by_token += [slot] * length
        return by_token

    def _write(
        self,
        token_ids: "array[int]",
        query_lens: list[int],
        context_lens: list[int],
        tables: "array[int]",
        sampled: Sequence[int],
        step: pb.StepRequest,
        previous: Tensor,
        staging: Staging,
        size: Size | None,
        adapter_slots: list[int],
        shared: bool = False,
    ) -> "tuple[Inputs, list[array[int]]]":
        """Also returns `_Run.layouts`.

        With `shared`, a row writes to the padding's slot if an earlier row already writes to its own slot.
        """
        padding_slot, groups = self._num_blocks * BLOCK_SIZE, self._groups
        tokens, rows, steps = len(token_ids), 0, step.run.steps or 1
        query_starts = [0, *accumulate(query_lens)]
        # A run has the positions and slots of a chunk with a token for each of its steps.
        lengths, ends = query_lens, context_lens
        if steps > 1:
            lengths, ends = [steps] * tokens, [end + steps - 1 for end in context_lens]
        table_starts = [0, *accumulate([-(-end // BLOCK_SIZE) for end in ends[:-1]])]
        positions: list[int] = []
        for length, end in zip(lengths, ends, strict=True):
            positions += range(end - length, end)
        spans, padding_lens = (lengths, ends, table_starts), []
        if size:
            rows, sequences = size.tokens - tokens, size.sequences - len(query_lens)
            token_ids.extend([0] * rows)
            # A decode's padding is sequences of one token. A prefill's is empty sequences, and rows that are in none.
            length = int(size.kind == "decode")
            query_starts += [tokens + length * (index + 1) for index in range(sequences)]
            padding_lens = [length] * sequences
            table_starts = table_starts + [len(tables) // groups] * sequences
            tables.extend([self._num_blocks] * (groups * bool(sequences)))
        of_groups, written, by_group = [], [], array("i")
        for group in range(groups):
            slots = _slots(*spans, table := tables[group::groups])
            if shared:
                writers = {slot: row for row, slot in reversed(list(enumerate(slots)))}
                slots = [slot if writers[slot] == row else padding_slot for row, slot in enumerate(slots)]
            # The groups' tables follow each other in one tensor, so that no address depends on their length.
            starts = [start + len(by_group) for start in table_starts] if group else table_starts
            of_groups.append((slots, [padding_slot] * rows + starts))
            written += slots
            by_group += table
        layouts = []
        for index in range(steps):
            # `advance` finds the later steps' rows of RoPE's table, because each step may write its own.
            packed = (
                positions[index::steps] if index else self._rope_rows(positions[::steps], query_lens, step, staging)
            )
            packed += [0] * rows + query_starts + [end + index for end in context_lens] + padding_lens
            for slots, rest in of_groups:
                packed += slots[index::steps] + rest
            layouts.append(array("i", packed))
        staging.write(layouts[0] + by_group, self._layout)
        last_rows = zip(sampled, rows_from_end(sampled), strict=True)
        staging.write(
            array("i", [query_starts[index + 1] - 1 - after for index, after in last_rows]), self._sampled_rows
        )
        self._make_views((len(token_ids), len(query_starts) - 1, len(sampled)), max(query_lens))
        ids, sampled_rows = self._views
        if previous.is_cpu:
            earlier = previous.tolist()
            _check_tokens(min(token_ids), max(token_ids), len(earlier), self._input_size)
            known = [token if token >= 0 else earlier[-1 - token] for token in token_ids]
            staging.write(array("i", known), self._token_ids)
        else:
            ids.copy_(resolve_tokens(ints(token_ids), previous, self._input_size, staging))
        adapters = None
        if adapter_slots:
            staging.write(array("i", adapter_slots + [-1] * rows), self._adapter_slots)
            adapters = self._adapter_slots.tensor[: len(token_ids)]
        kinds = size, self._state_layout, Variant(self._weights, adapters is not None), adapters
        return Inputs(ids, self._layouts, sampled_rows, self._shape, written, tokens, *kinds), layouts

    def _rope_rows(self, positions: list[int], lengths: list[int], step: pb.StepRequest, staging: Staging) -> list[int]:
        """Each token's row of RoPE's table, which for most models is its position. `lengths` are the queries'."""
        if self._rope and self._rope.varies:
            least_lens = np.zeros(len(lengths), np.int32)
            least_lens[: len(step.rope_lens) // 4] = ints(step.rope_lens)
            positions = self._rope.place(np.array(positions), least_lens.repeat(lengths), staging).tolist()
        if self._rope and step.rope_shifts:
            shifted = np.array(positions) - ints(step.rope_shifts).repeat(lengths)
            positions = self._rope.place_on_axes(shifted, ints(step.rope_axes).reshape(-1, 4), staging).tolist()
        return positions

    def _make_views(self, shape: tuple[int, int, int], longest: int) -> None:
        """Most steps have the shape and the longest query of the last, and reuse its views."""
        if (shape, longest) == (self._shape, self._longest):
            return
        (tokens, sequences, samples), layout = shape, self._layout.tensor
        sizes = [tokens, sequences + 1, sequences, *[tokens, sequences] * self._groups]
        positions, query_starts, context_lens, *own, tables = layout.split([*sizes, len(layout) - sum(sizes)])
        self._shape, self._views = shape, [self._token_ids.tensor[:tokens], self._sampled_rows.tensor[:samples]]
        bounds, self._longest = {"max_query_len": longest, "max_context_len": self._limits.max_model_len}, longest
        self._layouts = [
            Layout(positions, slots, query_starts, context_lens, table_starts, tables, **bounds)
            for slots, table_starts in zip(own[::2], own[1::2], strict=True)
        ]
        if self._states:
            self._state_layout = self._states.layout(query_starts, tokens)


def _slots(query_lens: list[int], context_lens: list[int], table_starts: list[int], tables: Sequence[int]) -> list[int]:
    """Each token's slot in one cache group."""
    slots: list[int] = []
    for length, end, table in zip(query_lens, context_lens, table_starts, strict=True):
        start = end - length
        while start < end:
            offset = start % BLOCK_SIZE
            slot, count = tables[table + start // BLOCK_SIZE] * BLOCK_SIZE + offset, BLOCK_SIZE - offset
            slots += range(slot, slot + (count if start + count < end else end - start))
            start += count
    return slots
