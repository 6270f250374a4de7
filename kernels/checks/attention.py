"""Trials of the ops that write and read the KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.sequences import CONTEXTS, PagedSequences
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import PLAIN, Fusion, KVCache, KVLayers, Softening
from phalanx.protos import BLOCK_SIZE

_LONGEST_WINDOW = 100
"""A model's own window would hide nothing of such contexts."""
_KEY_SCALE, _VALUE_SCALE = 2.7191, 0.00713
"""For E4M3, some keys are then subnormal, some values saturate, and no quotient is near a tie."""
_GAP_BYTES = 256
"""Between blocks, as when layers of several shapes share their memory."""


class AttentionTrials:
    """Four sequences in shuffled blocks, in the back end's cache and in the reference's."""

    def __init__(self, judge: Judge, heads: int, kv_heads: int, head_size: int, subject: Subject) -> None:
        self._judge, self._scale = judge, subject.scale
        # A model's own cap would hardly change such scores.
        self._softening = Softening(min(subject.score_cap, 3), 4 * judge.random(heads) if subject.has_sinks else None)
        self._width = (heads + 2 * kv_heads) * head_size
        self._query_width = heads * head_size
        self._sequences = PagedSequences(judge)
        self._cache = self._new_cache(self._sequences.blocks + 1, kv_heads, head_size)
        self._cache.keys[-1] = self._cache.values[-1] = torch.nan
        self._expected_cache = self._scaled(judge.reference.new_cache(self._sequences.blocks, kv_heads, head_size))
        self._cos_sin = judge.cos_sin(max(CONTEXTS), head_size)
        # E4M3 would make a large difference of a small one in rounding.
        draw = judge.random if judge.ops.cache_dtype == judge.ops.dtype else judge.coarse
        self._qkv = draw(sum(CONTEXTS), self._width)

    def store(self) -> None:
        """Fills the caches, which the other trials read."""
        judge, layout = self._judge, self._sequences.layout(CONTEXTS)
        actual, expected = judge.activation(self._qkv), self._qkv.clone()
        judge.ops.rope_store(actual, self._cos_sin.to(judge.ops.device), self._cache, judge.moved(layout))
        judge.reference.rope_store(expected, self._cos_sin, self._expected_cache, layout)
        judge.compare(actual[:, : self._query_width], expected[:, : self._query_width])
        pairs = (self._cache.keys, self._expected_cache.keys), (self._cache.values, self._expected_cache.values)
        written = layout.slots.long() // BLOCK_SIZE, slice(None), layout.slots.long() % BLOCK_SIZE
        for ours, wanted in pairs:
            wanted.copy_(wanted.to(judge.ops.cache_dtype))
            # A private layout can be read only through attention.
            if judge.ops.attention_paths["rope_store"] == "rope_store":
                judge.compare(ours.cpu()[written], wanted[written].float())

    def copy(self) -> None:
        """Out of two layers, into other blocks of two more, and out again. `store` must have run."""
        ops, cache, table = self._judge.ops, self._cache, self._sequences.tables[0][:3]
        slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).int()).flatten()
        stored = KVLayers([cache, cache])
        expected = torch.empty(shape := stored.rows_shape(len(slots)), dtype=self._judge.reference.cache_dtype)
        self._judge.reference.copy_out(KVLayers([self._expected_cache] * 2), slots, expected)
        rows = torch.zeros(shape, dtype=ops.cache_dtype, device=ops.device)
        ops.copy_out(stored, slots.to(ops.device), rows)
        self._judge.compare(rows, expected.float(), dtype=ops.dtype)

        blank = KVLayers([self._new_cache(len(table), cache.kv_heads, cache.head_size) for _ in range(2)])
        blocks, sent = torch.tensor([2, 0, 1], dtype=torch.int32), self._judge.random(*shape).to(ops.cache_dtype)
        ops.copy_in(blank, blocks.to(ops.device), sent.to(ops.device))
        slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).int()).flatten()
        ops.copy_out(blank, slots.to(ops.device), rows)
        if not torch.equal(rows.cpu().float(), sent.float()):
            raise Disagreement("blocks that were copied into the cache came out changed")

    def decode(self, window: int) -> None:
        self._attend([1, 1, 1, 1], window)

    def prefill(self, window: int) -> None:
        """A late chunk, a whole prompt, and beside them a decode."""
        self._attend([35, 70, 17, 1], window)

    def fused(self, fusion: Fusion) -> None:
        """Against the separate op. Only the writing of the result differs, so a few tokens are enough."""
        judge, query_lens, width = self._judge, [7, 1, 1, 1], self._query_width
        qkv = judge.activation(judge.random(sum(query_lens), self._width))
        arguments = qkv, self._cache, judge.moved(self._sequences.layout(query_lens)), self._scale, 0, PLAIN
        fusion.attention(*arguments, out := fusion.operand(fusion.empty(len(qkv), fusion.operand_words(width)), width))
        judge.compare(out, judge.ops.attention(*arguments), dtype=out.dtype)

    def _attend(self, query_lens: Sequence[int], window: int) -> None:
        judge, layout, window = self._judge, self._sequences.layout(query_lens), min(window, _LONGEST_WINDOW)
        # Larger queries give a few keys most of the weight, so that a wrong key shows.
        qkv = 2 * judge.random(sum(query_lens), self._width)
        ops, cap, sinks = judge.ops, self._softening.cap, self._softening.sinks
        softening = Softening(cap, None if sinks is None else ops.vector(sinks))
        poisoned = judge.moved(self._sequences.layout(query_lens, window))
        actual = ops.attention(judge.activation(qkv), self._cache, poisoned, self._scale, window, softening)
        expected = judge.reference.attention(qkv, self._expected_cache, layout, self._scale, window, self._softening)
        judge.compare(actual, expected, dtype=judge.ops.dtype)

    def _new_cache(self, blocks: int, kv_heads: int, head_size: int) -> KVCache:
        ops = self._judge.ops
        size = ops.block_bytes(kv_heads, head_size)
        memory = torch.empty(blocks, size + _GAP_BYTES, dtype=torch.uint8, device=ops.device)
        return self._scaled(ops.cache_in(memory[:, :size], kv_heads, head_size))

    def _scaled(self, cache: KVCache) -> KVCache:
        scale = self._judge.cache_scale
        return replace(cache, key_scale=scale(_KEY_SCALE), value_scale=scale(_VALUE_SCALE))
