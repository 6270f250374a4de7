"""Trials of the ops that write and read the KV cache."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import KVLayers, Layout, Softening
from phalanx.protos import BLOCK_SIZE

_CONTEXTS = (1100, 150, 17, 1)
"""The first context is long enough for a decode to use every split."""
_LONGEST_WINDOW = 100
"""A model's own window would hide nothing of such contexts."""


class AttentionTrials:
    """Four sequences in shuffled blocks, in the back end's cache and in the reference's."""

    def __init__(self, judge: Judge, heads: int, kv_heads: int, head_size: int, subject: Subject) -> None:
        self._judge, self._scale = judge, subject.scale
        # A model's own cap would hardly change such scores.
        self._softening = Softening(min(subject.score_cap, 3), 4 * judge.random(heads) if subject.has_sinks else None)
        self._width = (heads + 2 * kv_heads) * head_size
        self._query_width = heads * head_size
        counts = [-(-length // BLOCK_SIZE) for length in _CONTEXTS]
        self._tables = torch.randperm(sum(counts), generator=judge.generator).int().split(counts)
        # The last block is in no table. It stands for a block that a window has freed and another request has spoiled.
        self._cache = judge.ops.new_cache(sum(counts) + 1, kv_heads, head_size)
        self._cache.keys[-1] = self._cache.values[-1] = torch.nan
        self._expected_cache = judge.reference.new_cache(sum(counts), kv_heads, head_size)
        angles = 3 * judge.random(max(_CONTEXTS), head_size // 2)
        # Coarse, so that products with them are exact, and both caches get the same keys with or without FMA.
        self._cos_sin = (16 * torch.cat([angles.cos(), angles.sin()], 1)).round() / 16
        self._qkv = judge.random(sum(_CONTEXTS), self._width)

    def store(self) -> None:
        """Fills the caches, which the other trials read."""
        judge, layout = self._judge, self._layout(_CONTEXTS)
        actual, expected = judge.activation(self._qkv), self._qkv.clone()
        judge.ops.rope_store(actual, self._cos_sin.to(judge.ops.device), self._cache, judge.moved(layout))
        judge.reference.rope_store(expected, self._cos_sin, self._expected_cache, layout)
        judge.compare(actual[:, : self._query_width], expected[:, : self._query_width])
        pairs = (self._cache.keys, self._expected_cache.keys), (self._cache.values, self._expected_cache.values)
        written = layout.slots.long() // BLOCK_SIZE, slice(None), layout.slots.long() % BLOCK_SIZE
        for ours, wanted in pairs:
            wanted.copy_(wanted.to(judge.ops.dtype))
            # A private layout can be read only through attention.
            if judge.ops.attention_paths["rope_store"] == "rope_store":
                judge.compare(ours.cpu()[written], wanted[written])

    def copy(self) -> None:
        """Out of two layers, into other blocks of two more, and out again. `store` must have run."""
        ops, cache, table = self._judge.ops, self._cache, self._tables[0][:3]
        slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).int()).flatten()
        stored = KVLayers([cache, cache])
        expected = torch.empty(shape := stored.rows_shape(len(slots)))
        self._judge.reference.copy_out(KVLayers([self._expected_cache] * 2), slots, expected)
        rows = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
        ops.copy_out(stored, slots.to(ops.device), rows)
        self._judge.compare(rows, expected, dtype=ops.dtype)

        blank = KVLayers([ops.new_cache(len(table), cache.kv_heads, cache.head_size) for _ in range(2)])
        blocks, sent = torch.tensor([2, 0, 1], dtype=torch.int32), self._judge.random(*shape).to(ops.dtype)
        ops.copy_in(blank, blocks.to(ops.device), sent.to(ops.device))
        slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).int()).flatten()
        ops.copy_out(blank, slots.to(ops.device), rows)
        if not torch.equal(rows.cpu(), sent):
            raise Disagreement("blocks that were copied into the cache came out changed")

    def decode(self, window: int) -> None:
        self._attend([1, 1, 1, 1], window)

    def prefill(self, window: int) -> None:
        """A late chunk, a whole prompt, and beside them a decode."""
        self._attend([35, 70, 17, 1], window)

    def _attend(self, query_lens: Sequence[int], window: int) -> None:
        judge, layout, window = self._judge, self._layout(query_lens), min(window, _LONGEST_WINDOW)
        # Larger queries give a few keys most of the weight, so that a wrong key shows.
        qkv = 2 * judge.random(sum(query_lens), self._width)
        ops, cap, sinks = judge.ops, self._softening.cap, self._softening.sinks
        softening = Softening(cap, None if sinks is None else ops.vector(sinks))
        poisoned = judge.moved(self._layout(query_lens, window))
        actual = ops.attention(judge.activation(qkv), self._cache, poisoned, self._scale, window, softening)
        expected = judge.reference.attention(qkv, self._expected_cache, layout, self._scale, window, self._softening)
        judge.compare(actual, expected, dtype=judge.ops.dtype)

    def _layout(self, query_lens: Sequence[int], window: int = 0) -> Layout:
        """With a window, the table entries that lie wholly before it name the block of NaN."""

        def ints(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32)

        spans = [torch.arange(end - count, end).int() for count, end in zip(query_lens, _CONTEXTS, strict=True)]
        slots = [t[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for t, p in zip(self._tables, spans, strict=True)]
        tables = [table.clone() for table in self._tables]
        for table, span in zip(tables, spans, strict=True) if window else ():
            table[: max(int(span[0]) + 1 - window, 0) // BLOCK_SIZE] = len(self._cache.keys) - 1
        return Layout(
            positions=torch.cat(spans),
            slots=torch.cat(slots),
            query_starts=ints([0, *itertools.accumulate(query_lens)]),
            context_lens=ints(_CONTEXTS),
            table_starts=ints([0, *itertools.accumulate(map(len, self._tables[:-1]))]),
            block_tables=torch.cat(tables),
            max_query_len=max(query_lens),
        )
