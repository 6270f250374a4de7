"""An encoder's attention, in which each token sees its whole sequence and there is no cache.

Shapes: qkv is contiguous [T, 3, H, D], and out is [T, H, D]. A head is held as WIDE columns, a power of two.
Order: keys in ascending tiles from their sequence's first token, under a running softmax in float32 and base 2. The
    probabilities are rounded to the queries' type for the product with the values. The tile depends only on the type
    and on D, so a token's bits depend on its own sequence alone.
Speed: the tensor cores. Programs past the end of a short sequence return at once.
"""

# mypy: allow-untyped-decorators

import math

import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda.attention.split_kernels import NO_SCORE
from phalanx.kernels.cuda.tiles import has_tensor_cores, load_rows, padded
from phalanx.kernels.cuda.triton_bugs import overwrites_operands


def encoder_attention(qkv: Tensor, query_starts: Tensor, heads: int, longest: int, architecture: int) -> Tensor:
    """`Ops.encoder_attention`, on the calling thread's current GPU."""
    out, size = qkv.new_empty(len(qkv), qkv.shape[1] // 3), qkv.shape[1] // (3 * heads)
    is_large = has_tensor_cores(qkv.dtype, architecture) and size <= 128
    # Below 64 rows, sm_90 uses instructions that the fault of its assembler does not touch.
    rows = (32 if overwrites_operands(architecture) else 64) if is_large else 16
    attend_both_ways[len(query_starts) - 1, -(-longest // rows), heads](
        *(out, qkv, query_starts, math.log2(math.e) * size**-0.5),
        H=heads,
        D=size,
        WIDE=padded(size),
        ROWS=rows,
        KEYS=64 if is_large else 16,
        num_stages=2 if is_large else 1,
        enable_fp_fusion=True,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["query_starts"])
def attend_both_ways(
    out: tl.tensor,
    qkv: tl.tensor,
    query_starts: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid [S, ceil(longest / ROWS), H]."""
    start = tl.load(query_starts + tl.program_id(0))
    length = tl.load(query_starts + tl.program_id(0) + 1) - start
    if tl.program_id(1) * ROWS >= length:
        return
    kind: tl.constexpr = qkv.dtype.element_ty
    rows, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDE)[None, :]
    qkv += start.to(tl.int64) * (3 * H * D) + tl.program_id(2) * D
    out += start.to(tl.int64) * (H * D) + tl.program_id(2) * D
    queries = load_rows(qkv + rows * (3 * H * D), rows < length, columns, D, kind)
    output = tl.zeros([ROWS, WIDE], tl.float32)
    highest, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, length, KEYS):
        seen = first + tl.arange(0, KEYS)
        keys, present = qkv + seen * (3 * H * D) + H * D, seen < length
        scores = tl.dot(queries, tl.trans(load_rows(keys, present, columns, D, kind)), input_precision="ieee")
        scores = tl.where(present[None, :], scores * scale, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total, highest = tl.fma(total, decay, tl.sum(weights, 1)), new_highest
        values = load_rows(keys + H * D, present, columns, D, kind)
        output = tl.dot(weights.to(kind), values, output * decay[:, None], input_precision="ieee")
    tl.store(out + rows[:, None] * (H * D) + columns, output / total[:, None], (rows[:, None] < length) & (columns < D))
