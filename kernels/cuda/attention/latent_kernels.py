"""Latent attention, in Triton. Every head reads the same vectors, so heads are the rows of a tensor core's tile.

Shapes: queries are [T, H, C + P] and out is [T, H, C]. Vectors are [slots, C + P]. Any of these may hold more than 2^31
    elements. A tile holds the C columns as FRONT and the P as BACK. The other tensors are those of `Layout` and of
    split_kernels.py.
Work: a row of a tile is one head of one token. In `dense`, a tile's rows may be of several tokens of one sequence. In
    `sparse` they are of one token, whose slots are its own, and a position is a place in its selection.
Order: within a part, vectors in ascending tiles of KEYS, under a running softmax in float32 and base 2, as in
    paged_tile.py. With EXACT, a row's bits depend on nothing but its query, its context and the tile's shape.
Speed: a tile of vectors is copied to shared memory once, and serves as both keys and values. A decode is limited by the
    cache's bandwidth, and a prefill by that of shared memory, because a row's 512 sums leave room for few rows. The
    larger instructions of sm_90 need 64 rows, which TRANSPOSED finds by making the vectors the rows of both products.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.attention.paged_tile import read_blocks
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
from phalanx.protos import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _slots(
    table: tl.tensor, first: tl.tensor, stop: tl.tensor, IS_PAGED: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Of the tile that starts at `first`."""
    steps = tl.arange(0, KEYS)
    if IS_PAGED:
        slots = read_blocks(table, first, stop, KEYS) * _BLOCK_SIZE + steps % _BLOCK_SIZE
    else:
        slots = tl.load(table + first + steps, first + steps < stop, 0)
    return slots


@triton.jit
def _attend(
    front_queries: tl.tensor,
    back_queries: tl.tensor,
    vectors: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    IS_PAGED: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's highest score, softmax denominator and sums, over the places start:stop that are before its end."""
    ROWS: tl.constexpr = ends.shape[0]
    FRONT: tl.constexpr = front_queries.shape[1]
    ALONG_KEYS: tl.constexpr = 0 if TRANSPOSED else 1
    kind: tl.constexpr = front_queries.dtype
    front, back = tl.arange(0, FRONT)[None, :], C + tl.arange(0, back_queries.shape[1])[None, :]
    output = tl.zeros([FRONT, ROWS] if TRANSPOSED else [ROWS, FRONT], tl.float32)
    highest, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    start = start // KEYS * KEYS
    slots = _slots(table, start, stop, IS_PAGED, KEYS)
    for first in range(start, stop, KEYS):
        places = first + tl.arange(0, KEYS)
        cached = vectors + slots.to(tl.int64) * (C + P)
        # Read a tile early, or every copy of vectors would wait for a read of the table.
        slots = _slots(table, first + KEYS, stop, IS_PAGED, KEYS)
        # Unused slots are never read: a weight of zero would not cancel a NaN.
        latents = load_rows(cached, places < stop, front, C, kind)
        rotated = load_rows(cached, places < stop, back, C + P, kind)
        if TRANSPOSED:
            scores = tl.dot(latents, tl.trans(front_queries), tl.dot(rotated, tl.trans(back_queries)))
        else:
            scores = tl.dot(back_queries, tl.trans(rotated), input_precision="ieee")
            scores = tl.dot(front_queries, tl.trans(latents), scores, input_precision="ieee")
        is_seen = tl.expand_dims(places, 1 - ALONG_KEYS) < tl.expand_dims(ends, ALONG_KEYS)
        scores = tl.where(is_seen, scores * scale, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, ALONG_KEYS))
        weights = tl.exp2(scores - tl.expand_dims(new_highest, ALONG_KEYS))
        decay = tl.exp2(highest - new_highest)
        total = tl.fma(total, decay, tl.sum(weights, ALONG_KEYS))
        highest = new_highest
        output *= tl.expand_dims(decay, ALONG_KEYS)
        if TRANSPOSED:
            output = tl.dot(tl.trans(latents), weights.to(kind), output)
        else:
            output = tl.dot(weights.to(kind), latents, output, input_precision="ieee")
    return highest, total, tl.trans(output) if TRANSPOSED else output


@triton.jit
def _attend_share(
    out: tl.tensor,
    parts: tl.tensor,
    softmaxes: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    table: tl.tensor,
    first_row: tl.tensor,
    first_part: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    ends: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    unit: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    IS_PAGED: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Takes the places low:high of a table of `length`. A row has `count` parts, or none if that is all of them."""
    ROWS: tl.constexpr = wanted.shape[0]
    kind: tl.constexpr = queries.dtype.element_ty
    rows, stop = tl.arange(0, ROWS), tl.minimum(high, length)
    queries += first_row * (C + P) + rows * (C + P)
    front_queries = load_rows(queries, wanted, tl.arange(0, FRONT)[None, :], C, kind)
    back_queries = load_rows(queries, wanted, C + tl.arange(0, BACK)[None, :], C + P, kind)
    if EXACT:
        highest, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, FRONT], tl.float32)
        # `merge` reads every part, so a split writes those that its tile does not see too.
        for edge in tl.range(low, tl.where(count > 0, high, stop), unit, disable_licm=True):
            part_highest, part_total, part = _attend(
                front_queries, back_queries, vectors, table, ends, edge, tl.minimum(stop, edge + unit), scale,
                IS_PAGED, C, P, KEYS, TRANSPOSED,
            )  # fmt: skip
            if count > 0:
                index = first_part + (edge - low) // unit + rows * count
                store_pairs(softmaxes, index, part_highest, part_total, wanted)
                store_rows(parts, index, wanted, part, 0, C)
            else:
                highest, total, kept, added = fold(highest, total, part_highest, part_total)
                sums = fold_sums(sums, part, kept, added)
    else:
        highest, total, sums = _attend(
            front_queries, back_queries, vectors, table, ends, low, stop, scale, IS_PAGED, C, P, KEYS, TRANSPOSED
        )
        if count > 0:
            store_pairs(softmaxes, first_part + rows * count, highest, total, wanted)
            store_rows(parts, first_part + rows * count, wanted, sums, 0, C)
    if count == 0:
        store_rows(out + first_row * C, rows, wanted, sums * normaliser(highest, total, value_scale, None, rows), 0, C)


@kernel
def dense(
    out: tl.tensor,
    parts: tl.tensor,
    softmaxes: tl.tensor,
    directory: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    programs: tl.tensor,
    capacity: tl.tensor,
    unit: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Grid [tiles + programs]."""
    sequence, first, low, high, first_part, count, part = find_work(
        tl.program_id(0), query_starts, context_lens, sequences, 2**30, 2**30, programs, capacity, unit,
        H, H, ROWS, EXACT,
    )  # fmt: skip
    if sequence < 0:
        return

    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    last = tl.minimum(first + ROWS, query_len * H) - 1
    rows = first + tl.arange(0, ROWS)
    lists = (rows <= last) & (rows % H == 0) & (part == 0)
    store_pairs(directory, query_start.to(tl.int64) + rows // H, first_part + rows * count, count, lists)
    cached = tl.load(context_lens + sequence) - query_len
    _attend_share(
        out, parts, softmaxes, queries, vectors, block_tables + tl.load(table_starts + sequence),
        query_start.to(tl.int64) * H + first, first_part + first * count + part, count, rows <= last,
        cached + tl.minimum(rows, last) // H + 1, low, high, cached + last // H + 1, unit, scale, value_scale,
        True, C, P, FRONT, BACK, KEYS, TRANSPOSED, EXACT,
    )  # fmt: skip


@kernel
def sparse(
    out: tl.tensor,
    parts: tl.tensor,
    softmaxes: tl.tensor,
    directory: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    selected: tl.tensor,
    width: tl.tensor,
    unit: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Grid [T * ceil(H / ROWS), splits]. selected is [T, width], with any -1 last.

    No selection is longer than `width`, so the host can split them: `share` units for a program, `count` parts a row.
    """
    TILES: tl.constexpr = (H + ROWS - 1) // ROWS
    token, first, split = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS, tl.program_id(1)
    selected += token.to(tl.int64) * width
    length = 0
    for done in range(0, width, 2048):
        places = done + tl.arange(0, 2048)
        length += tl.sum((tl.load(selected + places, places < width, -1) >= 0).to(tl.int32), 0)
    store_pairs(directory, token, token * count * H, count, (first == 0) & (split == 0))
    first_part = token * count * H + first * count + (split * share if EXACT else split)
    _attend_share(
        out, parts, softmaxes, queries, vectors, selected, token.to(tl.int64) * H + first, first_part, count,
        first + tl.arange(0, ROWS) < H, tl.zeros([ROWS], tl.int32) + length, split * share * unit,
        tl.minimum((split + 1) * share * unit, width), length, unit, scale, value_scale,
        False, C, P, FRONT, BACK, KEYS, TRANSPOSED, EXACT,
    )  # fmt: skip
