"""The sequences that the trials of a paged cache share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.ops import Layout
from phalanx.protos import BLOCK_SIZE

CONTEXTS = (1100, 150, 17, 1)
"""The first context is long enough for a decode to use every split."""


class PagedSequences:
    """Sequences in shuffled blocks.

    Block number `blocks` is in no table. It stands for one that a window has freed and another request has spoiled.
    """

    def __init__(self, judge: Judge, contexts: Sequence[int] = CONTEXTS) -> None:
        counts = [-(-length // BLOCK_SIZE) for length in contexts]
        self.contexts, self.blocks = contexts, sum(counts)
        self.tables = torch.randperm(self.blocks, generator=judge.generator).int().split(counts)

    def layout(self, query_lens: Sequence[int], window: int = 0) -> Layout:
        """With a window, the table entries that lie wholly before it name the spoiled block."""

        def ints(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32)

        spans = [torch.arange(end - count, end).int() for count, end in zip(query_lens, self.contexts, strict=True)]
        slots = [t[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for t, p in zip(self.tables, spans, strict=True)]
        tables = [table.clone() for table in self.tables]
        for table, span in zip(tables, spans, strict=True) if window else ():
            table[: max(int(span[0]) + 1 - window, 0) // BLOCK_SIZE] = self.blocks
        return Layout(
            positions=torch.cat(spans),
            slots=torch.cat(slots),
            query_starts=ints([0, *itertools.accumulate(query_lens)]),
            context_lens=ints(self.contexts),
            table_starts=ints([0, *itertools.accumulate(map(len, self.tables[:-1]))]),
            block_tables=torch.cat(tables),
            max_query_len=max(query_lens),
        )
