"""Checks the inputs of latent attention's kernels, and puts them in the order of the kernels' parameters."""

import torch
from torch import Tensor, float32, int32

from phalanx.kernels.cpu.attention import checked_scale, sequence_arguments
from phalanx.kernels.cpu.memory import round_up
from phalanx.kernels.cpu.sizes import PANEL_ROWS, heads_elements, padded
from phalanx.kernels.cpu.stream import Arguments, Stream, check
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.ops import Layout

_WIDEST = 2048
"""A kernel's thread holds some dozens of cached vectors, or of a head's inputs, on its stack."""
_SPAN = 256
"""As in csrc/attention.h."""
_PARTIAL_ROWS = 4096
"""How many softmaxes, each of one head over one span, a small step's threads compute before they merge them."""
_RANKS = 4 << 20
"""How many positions an indexer scores before it selects, unless one context is longer."""


def rotation_arguments(x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> Arguments:
    tokens, heads = _count_heads("x", x, head_size)
    _, rotated = check("cos_sin", cos_sin, float32, None, None)
    check("positions", positions, int32, tokens)
    if rotated % 2 or rotated > head_size:
        raise ValueError(f"The rotated part of a head of {head_size} must be even and fit in it, and {rotated} is not.")
    return x, tokens, heads, head_size, cos_sin, rotated, positions


def check_matrices(matrices: Tensor) -> None:
    if matrices.dim() != 3 or not matrices.numel() or matrices.shape[2] > _WIDEST:
        raise ValueError(
            f"The CPU kernels take a matrix for each head with 1 to {_WIDEST} columns, not {list(matrices.shape)}."
        )


def product_arguments(x: Tensor, matrices: HeadMatrices, dtype: torch.dtype) -> tuple[Arguments, int]:
    """Also returns the width of the result."""
    heads, rows, columns = matrices.heads, matrices.rows, matrices.columns
    check("The packed matrices", matrices.data, dtype, heads_elements(heads, rows, columns))
    tokens, width = check("x", x, float32, None, None)
    if width % heads or (copied := width // heads - columns) < 0:
        raise ValueError(f"x has {width} columns, which is not {heads} heads of {columns} or more.")
    return (x, tokens, heads, matrices.data, rows, columns, copied), heads * (rows + copied)


def store_arguments(x: Tensor, cache: VectorCache, dtype: torch.dtype, slots: Tensor) -> Arguments:
    width = _width(cache, dtype)
    tokens, _ = check("x", x, float32, None, width)
    check("slots", slots, int32, tokens)
    return x, tokens, slots, cache.vectors, width, checked_scale(cache.scale)


def selection_arguments(
    queries: Tensor, weights: Tensor, cache: VectorCache, dtype: torch.dtype, layout: Layout, count: int
) -> Arguments:
    width = _width(cache, dtype)
    tokens, heads = _count_heads("queries", queries, width)
    check("weights", weights, float32, tokens, heads)
    checked_scale(cache.scale)
    if count < 1:
        raise ValueError(f"An indexer must select at least one position, not {count}.")
    return queries, weights, tokens, heads, cache.vectors, width, *sequence_arguments(layout, tokens), count


def selection_scratch(stream: Stream, tokens: int, longest: int) -> Arguments:
    if longest < 1:
        raise ValueError(f"The longest context must have at least one token, not {longest}.")
    each = round_up(longest, _SPAN)
    capacity = max(each, min(tokens * each, _RANKS))
    return stream.empty(capacity, dtype=int32), capacity


def attention_arguments(
    queries: Tensor, cache: VectorCache, dtype: torch.dtype, layout: Layout, latent_size: int, selected: Tensor | None
) -> tuple[Arguments, int]:
    """Also returns the width of the result."""
    width = _width(cache, dtype)
    tokens, heads = _count_heads("queries", queries, width)
    if not 0 < latent_size <= width:
        raise ValueError(f"A latent of {latent_size} is not part of a cached vector of {width}.")
    count = 0 if selected is None else check("selected", selected, int32, tokens, None)[1]
    cached, tables = (cache.vectors, width, checked_scale(cache.scale)), sequence_arguments(layout, tokens)
    return (queries, tokens, heads, *cached, *tables, selected, count, latent_size), heads * latent_size


def attention_scratch(stream: Stream, latent_size: int) -> Arguments:
    return stream.empty(_PARTIAL_ROWS, padded(latent_size) + PANEL_ROWS), _PARTIAL_ROWS


def _width(cache: VectorCache, dtype: torch.dtype) -> int:
    _, width = check("The cached vectors", cache.vectors, dtype, None, None)
    if not 0 < width <= _WIDEST:
        raise ValueError(f"The CPU kernels take cached vectors of 1 to {_WIDEST} elements, not {width}.")
    return width


def _count_heads(name: str, x: Tensor, head_size: int) -> tuple[int, int]:
    tokens, width = check(name, x, float32, None, None)
    if not 0 < head_size <= width or width % head_size:
        raise ValueError(f"{name} has {width} columns, which is not whole heads of size {head_size}.")
    return tokens, width // head_size
