"""A sparse indexer: Triton scores the cached keys, and select_slots.cu keeps the best.

Shapes: queries are [T, H, D], weights [T, H], and keys [slots, D]. A step's scores could take gigabytes, so its tokens
    take turns in one float32 buffer of at most SCRATCH_BYTES. The turns depend on shapes alone, so a CUDA graph can
    replay them.
Work: a program takes one token and a span of its context. Keys are the rows of a tile, and heads are its columns. A
    token that keeps its whole context is not scored.
Order: a float32 sum over D for each head, and then a fixed tree over the heads. A score's bits depend on nothing but
    its query and its key. The cache's scale is left out, because a positive factor does not change the ranking.
Speed: the bandwidth of L2, from which each token reads its keys again.
"""

# mypy: allow-untyped-decorators

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda.attention.splits import MixerTarget, Tiling
from phalanx.kernels.cuda.tiles import has_tensor_cores, load_rows, padded, readable
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import Layout
from phalanx.kernels.tuning.menus import Candidate
from phalanx.protos import BLOCK_SIZE

SCRATCH_BYTES = 256 << 20
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_MIN_SPAN = tl.constexpr(512)
_WARP, _MAX_THREADS, _SCORES_PER_THREAD = 32, 1024, 16


def offer(dtype: torch.dtype, heads: int, target: MixerTarget, launch: Callable[..., None]) -> list[Candidate]:
    """`launch` takes what `Context.launch` does."""
    default = Tiling(padded(heads), keys=16, stages=1, waves=16)
    if is_fast := has_tensor_cores(dtype, target.architecture):
        default = replace(default, keys=64, stages=3)
    tilings = [default, replace(default, waves=4)]
    if is_fast and not target.deterministic:
        tilings.append(replace(default, keys=128, stages=2, waves=8))
    # Another tile may give the heads to other threads, and so add them in another order.
    return [
        Candidate(str(tiling), functools.partial(select_slots, tiling, target, launch), tiling.keys == default.keys)
        for tiling in tilings
    ]


def select_slots(
    tiling: Tiling,
    target: MixerTarget,
    launch: Callable[..., None],
    queries: Tensor,
    weights: Tensor,
    cache: VectorCache,
    layout: Layout,
    count: int,
    longest: int,
) -> Tensor:
    """`Ops.select_slots`, on the calling thread's current GPU."""
    (tokens, heads), size = weights.shape, cache.vectors.shape[1]
    stride = -(-longest // BLOCK_SIZE) * BLOCK_SIZE
    at_once = max(min(SCRATCH_BYTES // (4 * stride), tokens), 1)
    selected = queries.new_empty(tokens, count, dtype=torch.int32)
    scores = queries.new_empty(at_once, stride, dtype=torch.float32)
    inputs = queries.contiguous(), weights.contiguous(), readable(cache.vectors, target.architecture)
    paging = layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables
    threads = min(max(padded(stride // _SCORES_PER_THREAD), _WARP), _MAX_THREADS)
    for first in range(0, tokens, at_once):
        rows = min(at_once, tokens - first)
        spans = min(-(-tiling.waves * target.multiprocessors // rows), -(-longest // _MIN_SPAN.value))
        sizes = len(layout.context_lens), first, stride, count
        score_keys[rows, spans](
            *(scores, *inputs, *paging, *sizes),
            H=heads,
            D=size,
            PADDED_H=tiling.rows,
            PADDED_D=padded(size),
            KEYS=tiling.keys,
            **tiling.options,
        )
        launch("select_slots", (rows, 1), threads, selected, scores, *paging, *sizes)
    return selected


_UNSPECIALISED = ["query_starts", "context_lens", "table_starts", "block_tables", "sequences", "first_token", "count"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_UNSPECIALISED)
def score_keys(
    scores: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    first_token: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PADDED_H: tl.constexpr,
    PADDED_D: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [rows of scores, spans]."""
    token = first_token + tl.program_id(0)
    sequence = 0
    beyond = sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_starts + middle) <= token
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)

    later = tl.load(query_starts + sequence + 1) - 1 - token
    seen = tl.load(context_lens + sequence) - later
    span = tl.cdiv(tl.maximum(tl.cdiv(seen, tl.num_programs(1)), _MIN_SPAN), KEYS) * KEYS
    start = tl.program_id(1) * span
    stop = tl.minimum(start + span, seen)
    if (later < 0) | (seen <= count) | (start >= stop):
        return

    kind: tl.constexpr = queries.dtype.element_ty
    heads, columns = tl.arange(0, PADDED_H), tl.arange(0, PADDED_D)[None, :]
    own_queries = tl.trans(load_rows(queries + (token.to(tl.int64) * H + heads) * D, heads < H, columns, D, kind))
    own_weights = tl.load(weights + token * H + heads, heads < H, 0.0).to(tl.float32)[None, :]
    table = block_tables + tl.load(table_starts + sequence)
    scores += tl.program_id(0) * stride
    ahead = start + tl.arange(0, KEYS)
    blocks = tl.load(table + ahead // _BLOCK_SIZE, ahead < stop, 0)
    for first in range(start, stop, KEYS):
        positions = first + tl.arange(0, KEYS)
        cached = keys + (blocks.to(tl.int64) * _BLOCK_SIZE + positions % _BLOCK_SIZE) * D
        # Read a tile early, or every copy of keys would wait for a read of the table.
        blocks = tl.load(table + (positions + KEYS) // _BLOCK_SIZE, positions + KEYS < stop, 0)
        products = tl.dot(load_rows(cached, positions < stop, columns, D, kind), own_queries, input_precision="ieee")
        # Unlike a maximum, this keeps NaN. A head of padding would make NaN of an infinite key.
        products = tl.where((products < 0) | (heads >= H)[None, :], 0.0, products)
        tl.store(scores + positions, tl.sum(products * own_weights, 1), positions < stop)
