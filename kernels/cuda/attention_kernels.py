"""Causal attention over the paged cache, in Triton.

Shapes: qkv is [T, H + 2G, D] and out is [T, H, D], with H = G * GROUP. Keys and values are [blocks, G, BLOCK_SIZE, D]
    and may hold more than 2^31 elements. The other tensors are those of `Layout`.
Work: `prefill` takes the sequences with several new tokens, and `decode` then `merge` take those with one. A row of a
    tile is one query head of one token. All rows share a KV head, so a group of any size reads its keys once.
Order: keys in ascending tiles, under a running softmax in float32 and base 2. The probabilities are rounded to the
    cache's type for the product with the values. Where a decode is split depends on its length and on the number of
    sequences, so its last bits can depend on the batch.
Speed: the tensor cores in prefill, and the bandwidth of the cache in decode.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.ops import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_MIN_SPLIT_KEYS = tl.constexpr(256)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
_UNSPECIALISED = ["query_starts", "context_lens", "table_starts", "block_tables", "window", "sequences", "splits"]
_kernel = triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_UNSPECIALISED)


@triton.jit
def _attend(
    query_rows: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Attends over positions start:stop, of which each row must see at least one.

    Returns the outputs [ROWS, PADDED_D], and the base-2 logarithms of the softmax denominators [ROWS].
    """
    columns = tl.arange(0, PADDED_D)[None, :]
    queries = tl.load(query_rows[:, None] + columns, columns < D, 0.0)
    # Finite, because a row may see nothing in its first tiles, and inf - inf is NaN.
    highest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, PADDED_D], tl.float32)
    for first in range(start, stop, KEYS):
        seen = first + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // _BLOCK_SIZE, seen < stop, 0).to(tl.int64)
        offsets = (((blocks * G + kv_head) * _BLOCK_SIZE + seen % _BLOCK_SIZE) * D)[:, None] + columns
        # Unused slots are never read: a weight of zero would not cancel a NaN.
        present = (seen < stop)[:, None] & (columns < D)
        key_tile = tl.load(keys + offsets, present, 0.0)
        value_tile = tl.load(values + offsets, present, 0.0)

        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        distance = positions[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(value_tile.dtype), value_tile, output * decay[:, None], input_precision="ieee")
        highest = new_highest
    return output / total[:, None], highest + tl.log2(total)


@_kernel
def prefill(
    out: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    sequences: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [T * GROUP // ROWS + S, G]. Sequence s starts at tile query_starts[s] * GROUP // ROWS + s.

    That leaves each sequence enough tiles and at most one to spare, with no table for the host to build.
    """
    # Later tiles see more keys, so they are started first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    sequence = 0
    beyond = sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)

    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    first_row = (tile - query_start * GROUP // ROWS - sequence) * ROWS
    last_row = tl.minimum(first_row + ROWS, query_len * GROUP) - 1
    if (query_len == 1) | (last_row < first_row):
        return

    # Rows past the end repeat the last, and are not stored.
    rows = tl.minimum(first_row + tl.arange(0, ROWS), last_row)
    tokens = (query_start + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    cached = tl.load(context_lens + sequence) - query_len
    query_rows = qkv + (tokens * (G * (GROUP + 2)) + heads) * D
    positions = cached + rows // GROUP
    table = block_tables + tl.load(table_starts + sequence)
    start = tl.maximum(cached + first_row // GROUP + 1 - window, 0)
    stop = cached + last_row // GROUP + 1
    output, _ = _attend(
        query_rows, positions, keys, values, table, kv_head, start, stop, scale, window, G, D, PADDED_D, ROWS, KEYS
    )
    columns = tl.arange(0, PADDED_D)[None, :]
    wanted = (first_row + tl.arange(0, ROWS) <= last_row)[:, None] & (columns < D)
    tl.store(out + ((tokens * (G * GROUP) + heads) * D)[:, None] + columns, output, wanted)


@_kernel
def decode(
    parts: tl.tensor,
    log_sums: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [S, G * ceil(GROUP / ROWS), splits]. Fills parts [S, H, splits, D] and log_sums [S, H, splits].

    A split that a short context does not need has minus infinity in log_sums, and its part is left unwritten.
    """
    sequence = tl.program_id(0)
    token = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return

    kv_head = tl.program_id(1) % G
    rows = tl.program_id(1) // G * ROWS + tl.arange(0, ROWS)
    heads = kv_head * GROUP + tl.minimum(rows, GROUP - 1)
    splits = tl.num_programs(2)
    entries = (sequence.to(tl.int64) * (G * GROUP) + heads) * splits + tl.program_id(2)

    context_len = tl.load(context_lens + sequence)
    visible = tl.minimum(context_len, window)
    # Whole tiles, because only the causal mask hides the keys past `stop`, and it hides none before the last split.
    split_keys = tl.cdiv(tl.maximum(tl.cdiv(visible, splits), _MIN_SPLIT_KEYS), KEYS) * KEYS
    start = context_len - visible + tl.program_id(2) * split_keys
    stop = tl.minimum(start + split_keys, context_len)
    if start >= stop:
        tl.store(log_sums + entries, -float("inf"), rows < GROUP)
        return

    query_rows = qkv + (token.to(tl.int64) * (G * (GROUP + 2)) + heads) * D
    positions = tl.zeros([ROWS], tl.int32) + context_len - 1
    table = block_tables + tl.load(table_starts + sequence)
    output, log_sum = _attend(
        query_rows, positions, keys, values, table, kv_head, start, stop, scale, window, G, D, PADDED_D, ROWS, KEYS
    )
    columns = tl.arange(0, PADDED_D)[None, :]
    tl.store(parts + (entries * D)[:, None] + columns, output, (rows < GROUP)[:, None] & (columns < D))
    tl.store(log_sums + entries, log_sum, rows < GROUP)


@_kernel
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    splits: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid [S, H]. Averages a decode's parts, each weighted by its share of the softmax denominator."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    token = tl.load(query_starts + sequence)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return

    entries = (sequence.to(tl.int64) * H + head) * splits + tl.arange(0, MAX_SPLITS)
    log_sum = tl.load(log_sums + entries, tl.arange(0, MAX_SPLITS) < splits, -float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    columns = tl.arange(0, PADDED_D)
    written = (log_sum != -float("inf"))[:, None] & (columns < D)[None, :]
    outputs = tl.load(parts + (entries * D)[:, None] + columns[None, :], written, 0.0)
    output = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + (token.to(tl.int64) * H + head) * D + columns, output, columns < D)
