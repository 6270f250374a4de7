"""The reference for latent attention and its indexer. Each works in pieces, so its memory is bounded."""

from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import Layout
from phalanx.protos import BLOCK_SIZE

_VALUES_AT_ONCE = 1 << 24


def attend(queries: Tensor, cache: VectorCache, layout: Layout, latent_size: int, scale: float) -> Tensor:
    """[T, H, width] -> float32 [T, H, latent_size], over each token's whole context."""
    output = queries.new_zeros(*queries.shape[:2], latent_size, dtype=torch.float32)
    for rows, _, vectors, hidden in _pieces(cache, layout, queries.shape[1]):
        scores = (queries[rows].float() * scale) @ vectors.T
        output[rows] = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(-1) @ vectors[:, :latent_size]
    return output


def attend_selected(queries: Tensor, cache: VectorCache, slots: Tensor, latent_size: int, scale: float) -> Tensor:
    """Like `attend`, over the slots [T, count] that are not -1."""
    output = queries.new_empty(*queries.shape[:2], latent_size, dtype=torch.float32)
    at_once = max(_VALUES_AT_ONCE // (slots.shape[1] * max(queries.shape[1:])), 1)
    for start in range(0, len(queries), at_once):
        rows = slice(start, start + at_once)
        missing = slots[rows] < 0
        vectors = _read(cache, slots[rows].clamp(min=0)).masked_fill_(missing[..., None], 0)
        scores = (queries[rows].float() * scale) @ vectors.mT
        output[rows] = scores.masked_fill_(missing[:, None], -torch.inf).softmax(-1) @ vectors[..., :latent_size]
    return output


def select(queries: Tensor, weights: Tensor, cache: VectorCache, layout: Layout, count: int) -> Tensor:
    """[T, H, width], [T, H] -> int32 [T, count]."""
    selected = queries.new_full([len(queries), count], -1, dtype=torch.int32)
    for rows, slots, keys, hidden in _pieces(cache, layout, queries.shape[1]):
        scores = (weights[rows, None].float() @ (queries[rows].float() @ keys.T).relu())[:, 0]
        scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).masked_fill_(hidden, -torch.inf)
        # Hidden positions come last in a context, so they also lose every tie.
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
        selected[rows, : best.shape[1]] = slots[best].masked_fill_(hidden.gather(1, best), -1).int()
    return selected


def _read(cache: VectorCache, slots: Tensor) -> Tensor:
    return cache.vectors[slots].float() * cache.scale


def _pieces(cache: VectorCache, layout: Layout, heads: int) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some rows of one sequence, its slots [N], their float32 vectors, and which of them lie ahead of each row."""
    starts = layout.query_starts.tolist()
    for s, (length, table) in enumerate(zip(layout.context_lens.tolist(), layout.table_starts.tolist(), strict=True)):
        positions = torch.arange(length, device=cache.vectors.device)
        slots = layout.block_tables[table + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        vectors, end = _read(cache, slots), starts[s + 1]
        at_once = max(_VALUES_AT_ONCE // (heads * max(length, 1)), 1)
        for start in range(starts[s], end, at_once):
            stop = min(start + at_once, end)
            own = positions[length - end + start : length - end + stop]
            yield slice(start, stop), slots, vectors, positions > own[:, None]
