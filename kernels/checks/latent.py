"""Trials of the ops of latent attention and of its indexer. Each fills its own cache, whose layout is public."""

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.sequences import CONTEXTS, PagedSequences
from phalanx.kernels.latent import IndexerShape, LatentShape, VectorCache
from phalanx.kernels.ops import Layout
from phalanx.kernels.reference import to_cache
from phalanx.protos import BLOCK_SIZE

_TOKENS = (1, 2, 53)
"""With 53 tokens, a product has whole tiles and a short one."""
_STEPS = ((1, 1, 1, 1), (9, 35, 17, 1))
"""Each sequence's new tokens: decodes, and then late chunks beside a whole prompt and a decode."""
_SCALE = 0.00713
"""For E4M3, some numbers then saturate, and no quotient of a coarse number is near a tie."""
_DROPPED = 300
"""How many positions of the longest context an indexer leaves out."""


def rotate(judge: Judge, heads: int, head_size: int, rotated: int) -> None:
    ops, expected, cos_sin = judge.ops, judge.random(5, heads * head_size), judge.cos_sin(40, rotated)
    actual, positions = judge.activation(expected), torch.tensor([39, 0, 7, 8, 7], dtype=torch.int32)
    ops.rotate(actual, head_size, cos_sin.to(ops.device), positions.to(ops.device))
    judge.reference.rotate(expected, head_size, cos_sin, positions)
    judge.compare(actual, expected)


def head_linear(judge: Judge, heads: int, rows: int, columns: int, copied: int) -> None:
    matrices = (judge.random(heads, rows, columns) / columns**0.5).to(judge.ops.dtype)
    packed, x = judge.ops.pack_heads(matrices), judge.random(max(_TOKENS), heads * (columns + copied))
    expected = judge.reference.head_linear(x, judge.reference.pack_heads(matrices))
    for tokens in _TOKENS:
        judge.compare(judge.ops.head_linear(judge.activation(x[:tokens]), packed), expected[:tokens])


def store_vectors(judge: Judge, width: int) -> None:
    """The other slots must not change."""
    ops, x, slots = judge.ops, judge.coarse(5, width), torch.tensor([7, 0, 31, 16, 15], dtype=torch.int32)
    actual, expected = _caches(judge, judge.coarse(2 * BLOCK_SIZE, width), _SCALE)
    ops.store_vectors(judge.activation(x), actual, slots.to(ops.device))
    judge.reference.store_vectors(x, expected, slots)
    judge.compare(actual.vectors, expected.vectors.float())


def attention(judge: Judge, shape: LatentShape, count: int = 0) -> None:
    """With a count, each token sees a random selection of at most that many slots."""
    ops, width, size = judge.ops, shape.latent_size + shape.rope_size, shape.latent_size
    sequences = PagedSequences(judge)
    ours, theirs = _caches(judge, _in_slots(sequences, judge.random(sum(CONTEXTS), width)), _SCALE)
    for query_lens in _STEPS:
        layout = sequences.layout(query_lens)
        # Larger queries give a few keys most of the weight, so that a wrong key shows.
        queries = 2 * judge.random(sum(query_lens), shape.heads * width)
        selected = _random_selection(judge, sequences, layout, count) if count else None
        moved = None if selected is None else selected.to(ops.device)
        actual = ops.latent_attention(judge.activation(queries), ours, judge.moved(layout), size, width**-0.5, moved)
        expected = judge.reference.latent_attention(queries, theirs, layout, size, width**-0.5, selected)
        judge.compare(actual, expected, dtype=ops.dtype)


def select_slots(judge: Judge, shape: IndexerShape) -> None:
    """Small integers make every score exact in any order of summation, and make many ties."""

    def integers(*sizes: int) -> Tensor:
        return torch.randint(-2, 3, sizes, generator=judge.generator).float()

    longest = shape.top_k + _DROPPED
    sequences = PagedSequences(judge, (longest, *CONTEXTS[1:]))
    keys = integers(sum(sequences.contexts), shape.head_size)
    keys[3, 0] = torch.nan
    ours, theirs = _caches(judge, _in_slots(sequences, keys), 0.5)
    for query_lens in _STEPS:
        layout, tokens = sequences.layout(query_lens), sum(query_lens)
        inputs = integers(tokens, shape.heads * shape.head_size), integers(tokens, shape.heads)
        sizes = shape.top_k, max(sequences.contexts)
        queries, weights = map(judge.activation, inputs)
        actual = judge.ops.select_slots(queries, weights, ours, judge.moved(layout), *sizes)
        if not torch.equal(actual.cpu(), judge.reference.select_slots(*inputs, theirs, layout, *sizes)):
            raise Disagreement("it selected other positions than the reference")


def _in_slots(sequences: PagedSequences, vectors: Tensor) -> Tensor:
    """The other slots hold NaN."""
    placed = torch.full((sequences.blocks * BLOCK_SIZE, vectors.shape[1]), torch.nan)
    placed[sequences.layout(sequences.contexts).slots] = vectors
    return placed


def _caches(judge: Judge, vectors: Tensor, scale: float) -> tuple[VectorCache, VectorCache]:
    """The back end's and the reference's."""
    held = to_cache(vectors, judge.ops.cache_dtype, scale := judge.cache_scale(scale))
    return VectorCache(held.to(judge.ops.device, copy=True), scale), VectorCache(
        held.to(judge.reference.cache_dtype), scale
    )


def _random_selection(judge: Judge, sequences: PagedSequences, layout: Layout, count: int) -> Tensor:
    selected = torch.full((len(layout.slots), count), -1, dtype=torch.int32)
    owners = torch.arange(len(sequences.tables)).repeat_interleave(layout.query_starts.diff())
    for row, owner, position in zip(selected, owners.tolist(), layout.positions.tolist(), strict=True):
        # A third is left out, so that a kernel that reads the whole context shows.
        kept = (
            torch.randperm(position + 1, generator=judge.generator)[: min(count, position * 2 // 3 + 1)].sort().values
        )
        row[: len(kept)] = sequences.tables[owner][kept // BLOCK_SIZE] * BLOCK_SIZE + kept % BLOCK_SIZE
    return selected
