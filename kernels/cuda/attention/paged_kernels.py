"""Causal attention over the paged cache, in Triton.

Shapes: qkv is [T, H + 2G, D] and out is [T, H, D], with H = G * GROUP. Keys and values are [blocks, G, BLOCK_SIZE, D],
    with `block_stride` elements from one block to the next. Any of these may hold more than 2^31 elements. The other
    tensors are those of `Layout`.
Work: `prefill` takes the sequences with at least `shortest` new tokens, and `decode` then `merge` take those with one.
    A row of a tile is one query head of one token. All rows share a KV head, so a group reads its keys once.
Order: `prefill` makes one pass of `attend`, so a token's result depends on nothing but its query and its context.
    Where `decode` splits a context depends on the number of sequences, so its last bits can depend on the batch.
Speed: the tensor cores in prefill, and the bandwidth of the cache in decode.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.attention.paged_tile import TO_BASE_TWO, attend

# A shorter context is split as if it had this length, and leaves its last splits idle.
_MIN_SPLIT_CONTEXT = tl.constexpr(1024)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
_LAYOUT = ["query_starts", "context_lens", "table_starts", "block_tables"]
_UNSPECIALISED = [*_LAYOUT, "window", "sequences", "shortest", "splits"]
_kernel = triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_UNSPECIALISED)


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
    block_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
    D: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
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
    if (query_len < shortest) | (last_row < first_row):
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
    out_rows = out + (tokens * (G * GROUP) + heads) * D
    wanted = first_row + tl.arange(0, ROWS) <= last_row
    attend(
        out_rows, wanted, query_rows, positions, keys, values, table, kv_head, start, stop,
        block_stride, scale, value_scale, window, sinks, heads, CAP, D, FRONT, BACK, KEYS,
    )  # fmt: skip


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
    block_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
    D: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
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
    oldest = tl.maximum(context_len - window, 0)
    origin = oldest // KEYS * KEYS
    # Whole tiles, because only the causal mask hides the keys past `stop`, and it hides none before the last split.
    split_keys = tl.cdiv(tl.maximum(context_len - origin, _MIN_SPLIT_CONTEXT), splits * KEYS) * KEYS
    start = tl.maximum(origin + tl.program_id(2) * split_keys, oldest)
    stop = tl.minimum(origin + (tl.program_id(2) + 1) * split_keys, context_len)
    if start >= stop:
        tl.store(log_sums + entries, -float("inf"), rows < GROUP)
        return

    query_rows = qkv + (token.to(tl.int64) * (G * (GROUP + 2)) + heads) * D
    positions = tl.zeros([ROWS], tl.int32) + context_len - 1
    table = block_tables + tl.load(table_starts + sequence)
    out_rows = parts + entries * D
    log_sum = attend(
        out_rows, rows < GROUP, query_rows, positions, keys, values, table, kv_head, start, stop,
        block_stride, scale, value_scale, window, None, heads, CAP, D, FRONT, BACK, KEYS,
    )  # fmt: skip
    tl.store(log_sums + entries, log_sum, rows < GROUP)


@_kernel
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    sinks: tl.tensor,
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
    highest = tl.max(log_sum, 0)
    weights = tl.exp2(log_sum - highest)
    total = tl.sum(weights, 0)
    if sinks is not None:
        # If this overflows, the result is zero, as it should be.
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * TO_BASE_TWO - highest)
    columns = tl.arange(0, PADDED_D)
    written = (log_sum != -float("inf"))[:, None] & (columns < D)[None, :]
    outputs = tl.load(parts + (entries * D)[:, None] + columns[None, :], written, 0.0)
    output = tl.sum(outputs * weights[:, None], 0) / total
    tl.store(out + (token.to(tl.int64) * H + head) * D + columns, output, columns < D)
