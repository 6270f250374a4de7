"""The paged attention of flash-attn-4, for the long queries of a step. It is the optional extra `flash-attn`.

The library needs no plan on the host and downloads nothing. It cannot split a context on sm_90, so short queries stay
with our kernel. It compiles a variant for some properties of a batch, and every call here keeps those the same.
"""

# mypy: allow-untyped-decorators

import functools
import importlib
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda import cache as kernel_cache
from phalanx.kernels.cuda.attention.paged import PagedShape, default_tiling, paged_attention
from phalanx.kernels.cuda.attention.split_kernels import kernel
from phalanx.kernels.cuda.attention.splits import NO_LIMIT, MixerTarget, Tiling, longest_context
from phalanx.kernels.ops import PLAIN, KVCache, Layout, Softening
from phalanx.kernels.tuning.menus import Candidate
from phalanx.protos import BLOCK_SIZE

VERSION = "4.0.0b43"
"""Betas differ in what makes them compile again, so no other version is used. pyproject.toml names the same one."""
SHORT_QUERY = 16
_HEAD_SIZES = {90: (64, 128, 256), 100: (64, 128), 103: (64, 128)}
_MAX_SEQUENCES = 256
"""With more, the library compiles another kernel."""
_MIN_TOKENS, _MANY_TILES = 256, 512
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_ENTRIES_AT_ONCE = tl.constexpr(1024)


def _is_installed() -> bool:
    try:
        return importlib.metadata.version("flash-attn-4") == VERSION
    except importlib.metadata.PackageNotFoundError:
        return False


@functools.cache
def _library() -> Callable[..., Any]:
    """Imported on first use, so that a broken installation fails its check like any other candidate."""
    # Without its disk cache, each replacement worker would compile again.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(kernel_cache.directory() / "flash-attn"))
    return importlib.import_module("flash_attn.cute").flash_attn_varlen_func  # type: ignore[no-any-return]


def offer(shape: PagedShape, target: MixerTarget) -> list[Candidate]:
    """For steps with a prefill. With an FP8 cache, the library would need the queries rounded too."""
    fits = shape.head_size in _HEAD_SIZES.get(target.architecture, ()) and shape.dtype != torch.float32
    if not fits or shape.is_fp8 or target.deterministic or not _is_installed():
        return []
    run = functools.partial(flash_attention, default_tiling("prefill", shape, target), target)
    return [Candidate(f"flash-attn-{VERSION}", run, sizes=range(_MIN_TOKENS, 2**62))]


def flash_attention(
    tiling: Tiling,
    target: MixerTarget,
    qkv: Tensor,
    cache: KVCache,
    layout: Layout,
    scale: float,
    window: int = 0,
    softening: Softening = PLAIN,
) -> Tensor:
    """`Ops.attention`, on the calling thread's current GPU. `tiling` takes what the library does not."""
    ours = functools.partial(paged_attention, tiling, target, qkv, cache, layout, scale, window, softening)
    sequences = len(layout.context_lens)
    if sequences > _MAX_SEQUENCES:
        return ours()
    # Zeros, so that an entry past a context is a valid page too.
    pages = layout.context_lens.new_zeros(sequences, -(-longest_context(layout) // BLOCK_SIZE))
    lengths = torch.empty_like(layout.context_lens)
    paging = layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables
    list_pages[(sequences,)](pages, lengths, *paging, pages.shape[1], min(window or NO_LIMIT, NO_LIMIT), SHORT_QUERY)
    out, _ = _library()(
        qkv.unflatten(1, (-1, cache.head_size))[:, : -2 * cache.kv_heads],
        cache.keys.transpose(1, 2),
        cache.values.transpose(1, 2),
        cu_seqlens_q=layout.query_starts,
        seqused_k=lengths,
        # Only a bound, but one that fits a single tile would select another kernel on sm_100.
        max_seqlen_q=max(len(qkv), _MANY_TILES),
        page_table=pages,
        softmax_scale=scale,
        causal=True,
        window_size=(min(window, NO_LIMIT) - 1, 0) if window else (None, None),
        learnable_sink=softening.sinks,
        softcap=float(softening.cap),
        num_splits=1,
        disable_scheduler_metadata=True,
    )
    return ours(into=out.flatten(1), longest_query=SHORT_QUERY)


@kernel
def list_pages(
    pages: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    longest_query: tl.tensor,
) -> None:
    """Grid [S]. Fills the library's page table [S, width] and its lengths [S], in which a short query has no keys.

    The library reads whole tiles of keys, even before a window, where a freed block may hold NaN. So a sequence starts
    at its first block in use. Masks count back from a sequence's end, and do not change.
    """
    sequence = tl.program_id(0)
    tokens = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
    context_len = tl.load(context_lens + sequence)
    freed = tl.maximum(context_len - tokens + 1 - window, 0) // _BLOCK_SIZE
    length = tl.where(tokens > longest_query, context_len - freed * _BLOCK_SIZE, 0)
    tl.store(lengths + sequence, length)
    table, used = block_tables + tl.load(table_starts + sequence) + freed, tl.cdiv(length, _BLOCK_SIZE)
    for first in range(0, used, _ENTRIES_AT_ONCE):
        entries = first + tl.arange(0, _ENTRIES_AT_ONCE)
        tl.store(
            pages + sequence.to(tl.int64) * width + entries, tl.load(table + entries, entries < used), entries < used
        )
