"""The inner loop of attention: a tile of queries against a run of one sequence's keys.

Shapes: Triton's tiles are powers of two, so a head is held as FRONT columns and then BACK more, which may be none.
    Columns past D are zeros that are never read or written.
Order: keys in ascending tiles that start at multiples of KEYS, under a running softmax in float32 and base 2. The
    probabilities are rounded to the queries' type for the product with the values. A tile that a row cannot see
    multiplies its sums by one and adds zero, so the row's bits do not depend on the rows beside it. An E4M3 cache is
    widened exactly. Its keys' scale is part of `scale`, and `value_scale` multiplies the finished sums.
Speed: the next tiles' keys and values are copied to shared memory while this one's are multiplied.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.tiles import load_rows
from phalanx.protos import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
TO_BASE_TWO = tl.constexpr(1.4426950408889634)


@triton.jit
def attend(
    out_rows: tl.tensor,
    wanted: tl.tensor,
    query_rows: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    CAP: tl.constexpr,
    D: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Attends over positions start:stop, of which each row must see at least one, and stores the wanted rows.

    Returns the base-2 logarithm of each row's softmax denominator.
    """
    ROWS: tl.constexpr = positions.shape[0]
    kind: tl.constexpr = query_rows.dtype.element_ty
    front = tl.arange(0, FRONT)[None, :]
    queries = load_rows(query_rows, wanted, front, D, kind)
    output = tl.zeros([ROWS, FRONT], tl.float32)
    if BACK > 0:
        back = FRONT + tl.arange(0, BACK)[None, :]
        back_queries = load_rows(query_rows, wanted, back, D, kind)
        back_output = tl.zeros([ROWS, BACK], tl.float32)
    # Finite, because a row may see nothing in its first tiles, and inf - inf is NaN.
    highest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + heads).to(tl.float32) * TO_BASE_TWO
        total += 1

    origin = start // KEYS * KEYS
    ahead = origin + tl.arange(0, KEYS)
    blocks = tl.load(table + ahead // _BLOCK_SIZE, ahead < stop, 0)
    for first in range(origin, stop, KEYS):
        seen = first + tl.arange(0, KEYS)
        offsets = blocks.to(tl.int64) * block_stride + (kv_head * _BLOCK_SIZE + seen % _BLOCK_SIZE) * D
        # Read a tile early, or every copy of keys would wait for a read of the table.
        blocks = tl.load(table + (seen + KEYS) // _BLOCK_SIZE, seen + KEYS < stop, 0)
        # Unused slots and freed blocks are never read: a weight of zero would not cancel a NaN.
        present = (seen >= start) & (seen < stop)

        scores = tl.dot(queries, tl.trans(load_rows(keys + offsets, present, front, D, kind)), input_precision="ieee")
        if BACK > 0:
            back_keys = load_rows(keys + offsets, present, back, D, kind)
            scores = tl.dot(back_queries, tl.trans(back_keys), scores, input_precision="ieee")
        scores *= scale
        if CAP > 0:
            scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)
        distance = positions[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        highest = new_highest

        weights = weights.to(kind)
        front_values = load_rows(values + offsets, present, front, D, kind)
        output = tl.dot(weights, front_values, output * decay[:, None], input_precision="ieee")
        if BACK > 0:
            back_values = load_rows(values + offsets, present, back, D, kind)
            back_output = tl.dot(weights, back_values, back_output * decay[:, None], input_precision="ieee")

    tl.store(out_rows[:, None] + front, output * value_scale / total[:, None], wanted[:, None] & (front < D))
    if BACK > 0:
        tl.store(out_rows[:, None] + back, back_output * value_scale / total[:, None], wanted[:, None] & (back < D))
    return highest + tl.log2(total)
