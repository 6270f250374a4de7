"""Causal attention over the paged cache, in Triton.

Shapes: qkv is [T, H + 2G, D] and out is [T, H, D], with H = G * GROUP. Keys and values are [blocks, G, BLOCK_SIZE, D],
    with `block_stride` elements from one block to the next. Any of these may hold more than 2^31 elements. The other
    tensors are those of `Layout` and of split_kernels.py.
Work: one kernel takes decodes, draft tokens and chunks. All rows of a tile share a KV head, so a group reads its keys
    once. split_kernels.py gives each program its tile and its part of the context.
Order: that of paged_tile.py within a part, and that of split_kernels.py over the parts. With EXACT, a token's result
    depends on nothing but its query, its context and the tile's shape.
Speed: the tensor cores in prefill, and the bandwidth of the cache in decode.
"""

# mypy: allow-untyped-decorators

import triton.language as tl

from phalanx.kernels.cuda.attention.paged_tile import attend
from phalanx.kernels.cuda.attention.split_kernels import (
    NO_SCORE,
    find_work,
    fold,
    fold_sums,
    kernel,
    normaliser,
    store_pairs,
    store_rows,
)
from phalanx.kernels.cuda.tiles import load_rows


@kernel
def paged(
    out: tl.tensor,
    parts: tl.tensor,
    softmaxes: tl.tensor,
    directory: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    longest_query: tl.tensor,
    programs: tl.tensor,
    capacity: tl.tensor,
    unit: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
    D: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Grid [(tiles + programs) * G]. The KV head varies fastest, so that spare programs come last."""
    H: tl.constexpr = G * GROUP
    kv_head = tl.program_id(0) % G
    sequence, first_row, low, high, first_part, count, part = find_work(
        tl.program_id(0) // G, query_starts, context_lens, sequences, window, longest_query, programs, capacity, unit,
        H, GROUP, ROWS, EXACT,
    )  # fmt: skip
    if sequence < 0:
        return

    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    last_row = tl.minimum(first_row + ROWS, query_len * GROUP) - 1
    wanted = first_row + tl.arange(0, ROWS) <= last_row
    # Rows past the end repeat the last, and are not stored.
    rows = tl.minimum(first_row + tl.arange(0, ROWS), last_row)
    tokens, heads = (query_start + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    own_parts = first_part + (rows // GROUP * H + heads) * count + part
    store_pairs(directory, tokens, own_parts, count, wanted & (heads == 0) & (part == 0))

    kind: tl.constexpr = qkv.dtype.element_ty
    query_rows = qkv + (tokens * (H + 2 * G) + heads) * D
    queries = load_rows(query_rows, wanted, tl.arange(0, FRONT)[None, :], D, kind)
    back_queries = tl.zeros([ROWS, 1], kind)
    if BACK > 0:
        back_queries = load_rows(query_rows, wanted, FRONT + tl.arange(0, BACK)[None, :], D, kind)
    cached = tl.load(context_lens + sequence) - query_len
    positions = cached + rows // GROUP
    table = block_tables + tl.load(table_starts + sequence)
    start = tl.maximum(cached + first_row // GROUP + 1 - window, low)
    stop = tl.minimum(cached + last_row // GROUP + 1, high)

    if EXACT:
        highest, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
        front, back = tl.zeros(queries.shape, tl.float32), tl.zeros(back_queries.shape, tl.float32)
        # `merge` reads every part, so a split writes those that its tile does not see too.
        first, last = tl.where(count > 0, low, start // unit * unit), tl.where(count > 0, high, stop)
        for edge in tl.range(first, last, unit, disable_licm=True):
            part_highest, part_total, part_front, part_back = attend(
                queries, back_queries, positions, keys, values, table, kv_head, tl.maximum(start, edge),
                tl.minimum(stop, edge + unit), block_stride, scale, window, CAP, D, FRONT, BACK, KEYS,
            )  # fmt: skip
            if count > 0:
                index = own_parts + (edge - low) // unit
                store_pairs(softmaxes, index, part_highest, part_total, wanted)
                store_rows(parts, index, wanted, part_front, 0, D)
                if BACK > 0:
                    store_rows(parts, index, wanted, part_back, FRONT, D)
            else:
                highest, total, kept, added = fold(highest, total, part_highest, part_total)
                front = fold_sums(front, part_front, kept, added)
                if BACK > 0:
                    back = fold_sums(back, part_back, kept, added)
    else:
        highest, total, front, back = attend(
            queries, back_queries, positions, keys, values, table, kv_head, start, stop,
            block_stride, scale, window, CAP, D, FRONT, BACK, KEYS,
        )  # fmt: skip
        if count > 0:
            store_pairs(softmaxes, own_parts, highest, total, wanted)
            store_rows(parts, own_parts, wanted, front, 0, D)
            if BACK > 0:
                store_rows(parts, own_parts, wanted, back, FRONT, D)

    if count == 0:
        factor = normaliser(highest, total, value_scale, sinks, heads)
        store_rows(out, tokens * H + heads, wanted, front * factor, 0, D)
        if BACK > 0:
            store_rows(out, tokens * H + heads, wanted, back * factor, FRONT, D)
