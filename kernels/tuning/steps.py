"""Made-up steps over a paged cache.

The cache repeats a pattern of blocks. So it is larger than the L2 cache, and the reference needs only the pattern.
Slots that a sequence must not read hold NaN.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.kernels.ops import Layout
from phalanx.kernels.tuning.workload import StepLimits
from phalanx.protos import BLOCK_SIZE

PATTERN_BLOCKS = 64
"""Block b of the pattern has b filled slots if b < BLOCK_SIZE, and is full otherwise."""
_CACHE_BYTES = 256 << 20
_MOST_BLOCKS = 1 << 14
_DECODE_TOKENS = 1 << 18
"""All contexts of a decode together. A cache that holds more sequences has shorter ones."""
_SHORTEST, _USUAL, _LONG = 512, 2048, 8192
_DRAFT_TOKENS, _DRAFTING_SEQUENCES = 8, 4
_DECODES_BESIDE = 3
_PADDED_SEQUENCES = 64


def spoil(pattern: Tensor) -> Tensor:
    """Puts NaN in the empty slots of [PATTERN_BLOCKS, BLOCK_SIZE, ...]."""
    for filled in range(BLOCK_SIZE):
        pattern[filled, filled:] = torch.nan
    return pattern


def repeats(block_bytes: int, limits: StepLimits) -> int:
    """How often a cache holds the pattern."""
    wanted = min(_CACHE_BYTES // block_bytes, _MOST_BLOCKS, limits.sequences * limits.context // BLOCK_SIZE)
    return max(wanted // PATTERN_BLOCKS, 1)


class MadeUpSequence(NamedTuple):
    queries: int
    context: int


def decodes(count: int, limits: StepLimits, least_context: int = 0) -> list[MadeUpSequence]:
    """Their contexts differ, as in a real batch."""
    longest = min(least_context + max(min(_DECODE_TOKENS // count, 2 * _USUAL), _SHORTEST), limits.context)
    return [
        MadeUpSequence(1, longest - (7 + 131 * index) % max((longest - least_context) // 2, 1))
        for index in range(count)
    ]


def prefill(tokens: int, limits: StepLimits, least_context: int = 0) -> list[MadeUpSequence]:
    """A few tokens are draft tokens on long contexts. More are a late chunk, with some decodes after it."""
    most_sequences = min(limits.sequences, tokens)
    if tokens <= _DRAFT_TOKENS * _DRAFTING_SEQUENCES:
        piece, earlier, beside = max(_DRAFT_TOKENS, -(-tokens // most_sequences)), _LONG, 0
    else:
        piece, earlier, beside = tokens, _USUAL, min(_DECODES_BESIDE, most_sequences - 1)
    piece, left = min(piece, limits.context), tokens - beside
    counts = [min(piece, left - start) for start in range(0, left, piece)] + [1] * beside
    earlier = max(earlier, least_context) - 3
    return [MadeUpSequence(count, min(count + earlier, limits.context)) for count in counts]


class MadeUpStep:
    """Its layouts are on the host."""

    def __init__(self, sequences: Sequence[MadeUpSequence], copies: int, window: int = 0) -> None:
        """`copies` is the result of `repeats`."""
        self.sequences, self._window = sequences, window
        counts = [-(-each.context // BLOCK_SIZE) for each in sequences]
        full = torch.arange(copies * PATTERN_BLOCKS, dtype=torch.int32).view(copies, -1)[:, BLOCK_SIZE:].flatten()
        shuffled = full[torch.randperm(len(full), generator=torch.Generator().manual_seed(0))]
        self._tables = shuffled[torch.arange(sum(counts)) % len(full)].split(counts)
        for table, (queries, context) in zip(self._tables, sequences, strict=True):
            if context % BLOCK_SIZE:
                table[-1] = context % BLOCK_SIZE
            if window:
                table[: max(context - queries + 1 - window, 0) // BLOCK_SIZE] = 0
        self.tokens = sum(each.queries for each in sequences)
        self.judged = sorted({sequences[0].queries // 2, sequences[0].queries - 1, self.tokens - 1})
        """The rows that are compared with the reference."""

    def layout(self, limits: StepLimits | None = None) -> Layout:
        """With limits, a prefill has the empty sequences that its graph would be padded with."""
        layout = _layout(self.sequences, self._tables)
        if not (limits and layout.max_query_len > 1 and self.tokens <= limits.graph_tokens):
            return layout
        padding = max(min(self.tokens, limits.sequences, _PADDED_SEQUENCES) - len(self.sequences), 0)
        zeros = torch.zeros(padding, dtype=torch.int32)
        return replace(
            layout,
            query_starts=torch.cat([layout.query_starts, zeros + self.tokens]),
            context_lens=torch.cat([layout.context_lens, zeros]),
            table_starts=torch.cat([layout.table_starts, zeros]),
        )

    def last_alone(self) -> Layout:
        return _layout([self.sequences[-1]._replace(queries=1)], self._tables[-1:])

    def judged_alone(self) -> Layout:
        """Each judged row as a sequence of its own, in the blocks of the pattern."""
        first, last = self.sequences[0], self.sequences[-1]
        owners = [0 if row < first.queries else -1 for row in self.judged]
        contexts = [
            first.context - first.queries + row + 1 if row < first.queries else last.context for row in self.judged
        ]
        tables = [self._tables[owner] % PATTERN_BLOCKS for owner in owners]
        return _layout([MadeUpSequence(1, context) for context in contexts], tables)

    def work(self, most_seen: int = 0) -> tuple[int, int]:
        """The cached tokens that the step must read, and its pairs of a query and a key."""
        read = pairs = 0
        for queries, context in self.sequences:
            seen = most_seen or self._window or context
            read += min(context, queries * seen if most_seen else seen + queries - 1)
            pairs += queries * min(context - (queries - 1) // 2, seen)
        return read, pairs


def _layout(sequences: Sequence[MadeUpSequence], tables: Sequence[Tensor]) -> Layout:
    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    queries, contexts = ints([each.queries for each in sequences]), ints([each.context for each in sequences])
    starts, table_starts = (ints([0, *itertools.accumulate(sizes)]) for sizes in (queries.tolist(), map(len, tables)))
    positions = torch.arange(int(starts[-1])).int() + (contexts - starts[1:]).repeat_interleave(queries)
    blocks = torch.cat(list(tables))
    own_blocks = blocks[table_starts[:-1].repeat_interleave(queries) + positions // BLOCK_SIZE]
    return Layout(
        positions=positions,
        slots=own_blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        query_starts=starts,
        context_lens=contexts,
        table_starts=table_starts[:-1],
        block_tables=blocks,
        max_query_len=int(queries.max()),
    )
