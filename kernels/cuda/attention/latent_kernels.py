"""Latent attention, in Triton. Every head reads the same vectors, so heads are the rows of a tensor core's tile.

Shapes: queries are [T, H, C + P] and out is [T, H, C]. Vectors are [slots, C + P]. Any of these may hold more than 2^31
    elements. A tile holds the C columns as FRONT and the P as BACK. The other tensors are those of `Layout`.
Work: a row of a tile is one head of one token. In `dense`, a tile's rows may be of several tokens of one sequence. In
    `sparse` they are of one token, whose slots are its own. A grid with several splits fills parts [N, H, splits, C]
    and log_sums [N, H, splits], which `merge_parts` then joins. A grid with one split writes to out.
Order: vectors in ascending tiles of KEYS, under a running softmax in float32 and base 2, as in paged_tile.py. With
    one split, a row's bits depend on nothing but its query and its context.
Speed: a tile of vectors is copied to shared memory once, and serves as both keys and values. A decode is limited by the
    cache's bandwidth, and a prefill by that of shared memory, because a row's 512 sums leave room for few rows.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.tiles import load_rows
from phalanx.protos import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
# A shorter split would spend its time on its queries and on writing its part.
_MIN_SPLIT_KEYS = tl.constexpr(128)

_LAYOUT = ["query_starts", "context_lens", "table_starts", "block_tables"]
_UNSPECIALISED = [*_LAYOUT, "selected", "sequences", "shortest", "singles", "splits", "count"]
_kernel = triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_UNSPECIALISED)


@triton.jit
def _slots(table: tl.tensor, places: tl.tensor, stop: tl.tensor, IS_PAGED: tl.constexpr) -> tl.tensor:
    if IS_PAGED:
        slots = tl.load(table + places // _BLOCK_SIZE, places < stop, 0) * _BLOCK_SIZE + places % _BLOCK_SIZE
    else:
        slots = tl.load(table + places, places < stop, 0)
    return slots


@triton.jit
def _attend_split(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    table: tl.tensor,
    first_row: tl.tensor,
    first_part: tl.tensor,
    wanted: tl.tensor,
    ends: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    IS_PAGED: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Takes this program's share of a table's first `length` places. Each row sees the places before its end.

    A row that sees nothing in its share gets minus infinity in log_sums, and its part must not be read.
    """
    ROWS: tl.constexpr = wanted.shape[0]
    kind: tl.constexpr = queries.dtype.element_ty
    rows, split, splits = tl.arange(0, ROWS), tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(tl.maximum(tl.cdiv(length, splits), _MIN_SPLIT_KEYS), KEYS) * KEYS
    start = split * share
    stop = tl.minimum(start + share, length)
    entries = (first_part + rows) * splits + split
    if start >= stop:
        tl.store(log_sums + entries, -float("inf"), wanted & (splits > 1))
        return

    front, back = tl.arange(0, FRONT)[None, :], C + tl.arange(0, BACK)[None, :]
    queries += first_row * (C + P) + rows * (C + P)
    front_queries = load_rows(queries, wanted, front, C, kind)
    back_queries = load_rows(queries, wanted, back, C + P, kind)
    output = tl.zeros([ROWS, FRONT], tl.float32)
    # Finite, because a row may see nothing, and inf - inf is NaN.
    highest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    slots = _slots(table, start + tl.arange(0, KEYS), stop, IS_PAGED)
    for first in range(start, stop, KEYS):
        places = first + tl.arange(0, KEYS)
        cached = vectors + slots.to(tl.int64) * (C + P)
        # Read a tile early, or every copy of vectors would wait for a read of the table.
        slots = _slots(table, places + KEYS, stop, IS_PAGED)
        # Unused slots are never read: a weight of zero would not cancel a NaN.
        latents = load_rows(cached, places < stop, front, C, kind)
        rotated = load_rows(cached, places < stop, back, C + P, kind)
        scores = tl.dot(back_queries, tl.trans(rotated), input_precision="ieee")
        scores = tl.dot(front_queries, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(places[None, :] < ends[:, None], scores * scale, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        highest = new_highest
        output = tl.dot(weights.to(kind), latents, output * decay[:, None], input_precision="ieee")

    total = tl.where(start < ends, total, 1.0)
    output *= (value_scale / total)[:, None]
    stored = wanted[:, None] & (front < C)
    if splits == 1:
        tl.store(out + first_row * C + rows[:, None] * C + front, output, stored)
    else:
        tl.store(parts + entries[:, None] * C + front, output, stored)
        tl.store(log_sums + entries, tl.where(start < ends, highest + tl.log2(total), -float("inf")), wanted)


@_kernel
def dense(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    singles: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [T * H // ROWS + S, splits], for the sequences with at least `shortest` new tokens. N is T.

    Sequence s starts at tile query_starts[s] * H // ROWS + s, which leaves each sequence enough tiles. With `singles`,
    the grid is [S * ceil(H / ROWS), splits], for the sequences with one new token, and N is S.
    """
    # Later tiles see more vectors, so they are started first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    TILES: tl.constexpr = (H + ROWS - 1) // ROWS
    sequence = tl.where(singles != 0, tile // TILES, 0)
    beyond = tl.where(singles != 0, 0, sequences)
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_starts + middle) * H // ROWS + middle <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)

    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    first = tl.where(singles != 0, tile % TILES, tile - query_start * H // ROWS - sequence) * ROWS
    last = tl.minimum(first + ROWS, query_len * H) - 1
    if (query_len < shortest) | ((singles != 0) & (query_len > 1)) | (last < first):
        return

    rows = first + tl.arange(0, ROWS)
    cached = tl.load(context_lens + sequence) - query_len
    _attend_split(
        out, parts, log_sums, queries, vectors, block_tables + tl.load(table_starts + sequence),
        query_start.to(tl.int64) * H + first, tl.where(singles != 0, sequence, query_start) * H + first,
        rows <= last, cached + tl.minimum(rows, last) // H + 1, cached + last // H + 1, scale, value_scale,
        True, C, P, FRONT, BACK, KEYS,
    )  # fmt: skip


@_kernel
def sparse(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    selected: tl.tensor,
    count: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [T * ceil(H / ROWS), splits]. selected is [T, count], with any -1 last. N is T."""
    TILES: tl.constexpr = (H + ROWS - 1) // ROWS
    token, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS
    selected += token.to(tl.int64) * count
    length = 0
    for done in range(0, count, 2048):
        places = done + tl.arange(0, 2048)
        length += tl.sum((tl.load(selected + places, places < count, -1) >= 0).to(tl.int32), 0)
    _attend_split(
        out, parts, log_sums, queries, vectors, selected, token.to(tl.int64) * H + first, token * H + first,
        first + tl.arange(0, ROWS) < H, tl.zeros([ROWS], tl.int32) + length, length, scale, value_scale,
        False, C, P, FRONT, BACK, KEYS,
    )  # fmt: skip


@_kernel
def merge_parts(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    singles: tl.tensor,
    splits: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid [N, H, ceil(C / COLUMNS)]. Averages a row's parts, each weighted by its share of the softmax denominator."""
    token, head = tl.program_id(0), tl.program_id(1)
    entries = (token * H + head) * splits + tl.arange(0, MAX_SPLITS)
    has_parts = token < tl.load(query_starts + sequences)
    if singles != 0:
        token = tl.load(query_starts + tl.program_id(0))
        has_parts = tl.load(query_starts + tl.program_id(0) + 1) - token == 1
    if not has_parts:
        return

    log_sum = tl.load(log_sums + entries, tl.arange(0, MAX_SPLITS) < splits, -float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    written = (log_sum != -float("inf"))[:, None] & (columns < C)[None, :]
    outputs = tl.load(parts + (entries * C)[:, None] + columns[None, :], written, 0.0)
    output = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + (token.to(tl.int64) * H + head) * C + columns, output, columns < C)
