"""Checks the inputs of the kernels that use a KV cache, and puts them in the order of the kernels' parameters."""

import torch
from torch import Tensor, float32, int32

from phalanx.kernels.cpu.sizes import padded
from phalanx.kernels.cpu.stream import Arguments, check
from phalanx.kernels.ops import KVCache, KVLayers, Layout, Softening
from phalanx.protos import BLOCK_SIZE


def store_arguments(qkv: Tensor, cos_sin: Tensor, cache: KVCache, dtype: torch.dtype, layout: Layout) -> Arguments:
    paged = _cache_arguments(cache, dtype)
    tokens, heads = _count_queries(qkv, cache)
    check("cos_sin", cos_sin, float32, None, cache.head_size)
    check("positions", layout.positions, int32, tokens)
    check("slots", layout.slots, int32, tokens)
    return qkv, tokens, heads, cos_sin, layout.positions, layout.slots, *paged


def attention_arguments(
    qkv: Tensor, cache: KVCache, dtype: torch.dtype, layout: Layout, scale: float, window: int, softening: Softening
) -> Arguments:
    paged = _cache_arguments(cache, dtype)
    tokens, heads = _count_queries(qkv, cache)
    tables = sequence_arguments(layout, tokens)
    if window < 0:
        raise ValueError(f"The window must be 0 or more, not {window}.")
    if softening.sinks is not None:
        check("sinks", softening.sinks, float32, heads)
    return qkv, tokens, heads, *paged, *tables, float(scale), window, float(softening.cap), softening.sinks


def copy_arguments(layers: KVLayers, dtype: torch.dtype, places: Tensor, tokens_each: int, rows: Tensor) -> Arguments:
    (count,) = check("The slots or blocks", places, int32, None)
    check("rows", rows, dtype, *layers.rows_shape(count * tokens_each))
    _check_cache(layers.caches[0], dtype)
    shape = len(layers.caches), layers.kv_heads, layers.head_size, layers.block_stride
    return layers.addresses, *shape, places, count, rows


def sequence_arguments(layout: Layout, tokens: int) -> Arguments:
    (sequences,) = check("context_lens", layout.context_lens, int32, None)
    check("query_starts", layout.query_starts, int32, sequences + 1)
    check("table_starts", layout.table_starts, int32, sequences)
    check("block_tables", layout.block_tables, int32, None)
    if tokens and not sequences:
        raise ValueError(f"The layout has no sequence for the {tokens} tokens.")
    return sequences, layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables


def _count_queries(qkv: Tensor, cache: KVCache) -> tuple[int, int]:
    """Returns the counts of tokens and of query heads."""
    tokens, width = check("qkv", qkv, float32, None, None)
    groups, rest = divmod(width, cache.kv_heads * cache.head_size)
    if rest or groups < 3:
        raise ValueError(
            f"qkv has {width} columns, which is not queries, keys and values "
            f"for {cache.kv_heads} KV heads of size {cache.head_size}."
        )
    return tokens, (groups - 2) * cache.kv_heads


def checked_scale(scale: float) -> float:
    if not 0 < scale < torch.inf:
        raise ValueError(f"A cache's scale must be finite and positive, not {scale}.")
    return float(scale)


def _cache_arguments(cache: KVCache, dtype: torch.dtype) -> Arguments:
    _check_cache(cache, dtype)
    scales = checked_scale(cache.key_scale), checked_scale(cache.value_scale)
    return cache.keys, cache.kv_heads, cache.head_size, cache.keys.stride(0), *scales


def _check_cache(cache: KVCache, dtype: torch.dtype) -> None:
    keys, half = cache.keys, BLOCK_SIZE * padded(cache.head_size)
    if keys.dtype != dtype or keys.shape[1:] != (cache.kv_heads, half) or keys.stride()[1:] != (2 * half, 1):
        raise ValueError(f"The cache was not made by the {dtype} CPU kernels.")
