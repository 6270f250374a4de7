"""Splits long contexts among programs and merges their parts, for paged and latent attention.

Work: a row is one head of one token, and a tile is up to ROWS rows of one sequence. Contexts are cut into units of
    positions, at multiples of `unit`. Every program reads all of a step's lengths and finds its own tile and units, so
    a long context gets many programs whatever else the step holds, in a CUDA graph too.
Shapes: a part is a row's running softmax over some units: its sums in parts [N, D], and its highest score and its
    denominator in softmaxes [N, 2]. directory [T, 2] has each token's first part and its parts for each head, which
    are 0 if the token was not split.
Order: `fold` joins parts in ascending order. Usually a part is all of a program's units, so last bits depend on the
    batch. With EXACT each unit is a part, and a program that has a whole context folds them itself, with the arithmetic
    of `merge`. A row then has the same bits whether it was split or not, and however many ways.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

MAX_SPLITS = tl.constexpr(64)
NO_SCORE = tl.constexpr(-1e38)
"""Finite, because a row may see nothing in a tile or a part, and inf - inf is NaN."""
_TO_BASE_TWO = tl.constexpr(1.4426950408889634)
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_PARTS_AT_ONCE = tl.constexpr(8)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
_LAYOUT = ["query_starts", "context_lens", "table_starts", "block_tables", "sequences", "selected", "width"]
_UNSPECIALISED = [*_LAYOUT, "window", "longest_query", "programs", "capacity", "unit", "share", "count"]
kernel = triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_UNSPECIALISED)


@triton.jit
def _measure(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    index: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    longest_query: tl.tensor,
    unit: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's new tokens, the first unit that they see, and how many they see."""
    real = index < sequences
    tokens = tl.load(query_starts + index + 1, real, 0) - tl.load(query_starts + index, real, 0)
    context_len = tl.load(context_lens + index, real, 0)
    origin = tl.maximum(context_len - tokens + 1 - window, 0) // unit
    units = tl.maximum((context_len + unit - 1) // unit - origin, 1)
    return tl.where(tokens <= longest_query, tokens, 0), origin, units


@triton.jit
def find_work(
    program: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    longest_query: tl.tensor,
    programs: tl.tensor,
    capacity: tl.tensor,
    unit: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Cuts the step's work into about `programs` equal shares, which takes at most that many more than its tiles.

    A token has GROUP rows here, and H in all. Sequences with over `longest_query` tokens are left out, and those whose
    parts do not fit `capacity` are not split. Returns the sequence, or -1 for a spare program; the tile's first row;
    the positions low:high; the sequence's first part; the parts of a row; and which of them begins at `low`.
    """
    work = tl.zeros([], tl.int64)
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        index = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        tokens, _origins, units = _measure(query_starts, context_lens, index, sequences, window, longest_query, unit)
        work += tl.sum(((tokens * GROUP + ROWS - 1) // ROWS).to(tl.int64) * units, 0)
    fair = tl.maximum((work + programs - 1) // programs, 1).to(tl.int32)

    sequence, rank, own_share, first_part, given = -1, 0, 0, 0, 0
    taken = tl.zeros([], tl.int64)
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        index = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        tokens, _origins, units = _measure(query_starts, context_lens, index, sequences, window, longest_query, unit)
        splits = tl.minimum((units + fair - 1) // fair, MAX_SPLITS)
        shares = (units + splits - 1) // splits
        splits = (units + shares - 1) // shares
        parts = tokens.to(tl.int64) * H * (units if EXACT else splits)
        parts = tl.where((splits > 1) & (parts <= capacity), parts, 0)
        part_stops = taken + tl.cumsum(parts, 0)
        is_split = (parts > 0) & (part_stops <= capacity)
        counts = (tokens * GROUP + ROWS - 1) // ROWS * tl.where(is_split, splits, 1)
        ranks = program - given - tl.cumsum(counts, 0) + counts
        is_own = (ranks >= 0) & (ranks < counts)
        sequence += tl.sum(tl.where(is_own, index + 1, 0), 0)
        rank += tl.sum(tl.where(is_own, ranks, 0), 0)
        own_share += tl.sum(tl.where(is_own, tl.where(is_split, shares, units), 0), 0)
        first_part += tl.sum(tl.where(is_own & is_split, part_stops - parts, 0).to(tl.int32), 0)
        if first + _SEQUENCES_AT_ONCE < sequences:
            taken += tl.sum(parts, 0)
            given += tl.sum(counts, 0)

    own_tokens, origin, own_units = _measure(
        query_starts, context_lens, tl.maximum(sequence, 0), sequences, window, longest_query, unit
    )
    own_share = tl.maximum(own_share, 1)
    own_splits = (own_units + own_share - 1) // own_share
    # Later tiles see more keys, so they are started first.
    first_row = ((own_tokens * GROUP - 1) // ROWS - rank // own_splits) * ROWS
    split = rank % own_splits
    low = (origin + split * own_share) * unit
    high = (origin + tl.minimum((split + 1) * own_share, own_units)) * unit
    count = tl.where(own_splits > 1, own_units if EXACT else own_splits, 0)
    return sequence, first_row, low, high, first_part, count, split * own_share if EXACT else split


@triton.jit
def store_pairs(pairs: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(pairs + 2 * index, first, wanted)
    tl.store(pairs + 2 * index + 1, second, wanted)


@triton.jit
def store_rows(
    out: tl.tensor, rows: tl.tensor, wanted: tl.tensor, numbers: tl.tensor, FIRST: tl.constexpr, D: tl.constexpr
) -> None:
    """Into rows of D, from column FIRST on."""
    columns = FIRST + tl.arange(0, numbers.shape[1])[None, :]
    tl.store(out + rows[:, None] * D + columns, numbers, wanted[:, None] & (columns < D))


@triton.jit
def fold(
    highest: tl.tensor, total: tl.tensor, part_highest: tl.tensor, part_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds a part to a running softmax, and also returns the weights for `fold_sums`. An empty part changes no bit.

    Every multiply-add here is explicit, so that the compiler cannot round one differently in another kernel.
    """
    new_highest = tl.maximum(highest, part_highest)
    kept, added = tl.exp2(highest - new_highest), tl.exp2(part_highest - new_highest)
    return new_highest, tl.fma(total, kept, part_total * added), kept, added


@triton.jit
def fold_sums(sums: tl.tensor, part: tl.tensor, kept: tl.tensor, added: tl.tensor) -> tl.tensor:
    return tl.fma(sums, tl.broadcast_to(kept[:, None], sums.shape), part * added[:, None])


@triton.jit
def normaliser(
    highest: tl.tensor, total: tl.tensor, value_scale: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """[rows, 1]: what turns finished sums into results."""
    if sinks is not None:
        # If this overflows, the result is zero, as it should be.
        sink = tl.load(sinks + heads).to(tl.float32)
        total += tl.exp2(tl.fma(sink, tl.full(sink.shape, _TO_BASE_TWO, tl.float32), -highest))
    return (value_scale / tl.where(total == 0, 1.0, total))[:, None]


@kernel
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    softmaxes: tl.tensor,
    directory: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_D: tl.constexpr,
) -> None:
    """Grid [T, ceil(H / HEADS)]. Finishes the rows of out [T, H, D] that were split."""
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(directory + 2 * token + 1)
    # Padding belongs to no sequence, so nothing has written its place in the directory.
    if (token >= tl.load(query_starts + sequences)) | (count == 0):
        return

    wanted = tl.program_id(1) * HEADS + tl.arange(0, HEADS) < H
    heads = tl.minimum(tl.program_id(1) * HEADS + tl.arange(0, HEADS), H - 1)
    columns = tl.arange(0, PADDED_D)[None, :]
    first_parts = tl.load(directory + 2 * token) + heads * count
    highest, total = tl.full([HEADS], NO_SCORE, tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, PADDED_D], tl.float32)
    # The next parts are copied while this one is folded.
    for index in tl.range(0, count, num_stages=_PARTS_AT_ONCE):
        own = first_parts + index
        highest, total, kept, added = fold(
            highest, total, tl.load(softmaxes + 2 * own), tl.load(softmaxes + 2 * own + 1)
        )
        sums = fold_sums(sums, tl.load(parts + own[:, None] * D + columns, columns < D, 0.0), kept, added)
    store_rows(out, token * H + heads, wanted, sums * normaliser(highest, total, value_scale, sinks, heads), 0, D)
