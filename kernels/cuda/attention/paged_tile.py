"""The inner loop of attention: a tile of queries against a run of one sequence's keys.

Shapes: Triton's tiles are powers of two, so a head is held as FRONT columns and then BACK more, which may be none.
    Columns past D are zeros that are never read or written.
Order: keys in ascending tiles that start at multiples of KEYS, under a running softmax in float32 and base 2. The
    probabilities are rounded to the queries' type for the product with the values. A tile that a row cannot see
    multiplies its sums by one and adds zero, so the row's bits do not depend on the rows beside it. An E4M3 cache is
    widened exactly. Its keys' scale is part of `scale`.
Speed: the next tiles' keys and values are copied to shared memory while this one's are multiplied.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.attention.split_kernels import NO_SCORE
from phalanx.kernels.cuda.tiles import load_rows
from phalanx.protos import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def read_blocks(table: tl.tensor, first: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The block of each position in a tile. A block's positions have one mask, so a thread reads its entry once."""
    entries = first // _BLOCK_SIZE + tl.arange(0, KEYS) // _BLOCK_SIZE
    return tl.load(table + entries, entries * _BLOCK_SIZE < stop, 0)


@triton.jit
def attend(
    queries: tl.tensor,
    back_queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    CAP: tl.constexpr,
    D: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Attends over positions start:stop. Each end must be a multiple of KEYS, or the end of what any row sees.

    Returns each row's highest score, its softmax denominator, and its FRONT and BACK sums.
    """
    ROWS: tl.constexpr = positions.shape[0]
    kind: tl.constexpr = queries.dtype
    front = tl.arange(0, FRONT)[None, :]
    output, back_output = tl.zeros([ROWS, FRONT], tl.float32), tl.zeros(back_queries.shape, tl.float32)
    if BACK > 0:
        back = FRONT + tl.arange(0, BACK)[None, :]
    highest, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)

    origin, steps = start // KEYS * KEYS, tl.arange(0, KEYS)
    blocks = read_blocks(table, origin, stop, KEYS)
    for first in range(origin, stop, KEYS):
        seen = first + steps
        offsets = blocks.to(tl.int64) * block_stride + (kv_head * _BLOCK_SIZE + steps % _BLOCK_SIZE) * D
        # Read a tile early, or every copy of keys would wait for a read of the table.
        blocks = read_blocks(table, first + KEYS, stop, KEYS)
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
    return highest, total, output, back_output
