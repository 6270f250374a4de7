"""A product in which each head has its own matrix.

Shapes: x is [T, H, K + P], with `stride` elements from one token to the next. Matrices are contiguous [H, N, K], and
    out is contiguous [T, H, N + P]. The last P elements of each head are copied.
Order: that of linear.py, so a result's bits depend on neither the batch nor the other heads.
Speed: in decode, launch latency. In prefill, the bandwidth of x and out, because the sums are short.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda.products.linear import choose_tiles
from phalanx.kernels.latent import HeadMatrices


def head_linear(x: Tensor, matrices: HeadMatrices, architecture: int) -> Tensor:
    """`Ops.head_linear`, on the calling thread's current GPU."""
    (tokens, width), heads, tiles = x.shape, matrices.heads, choose_tiles(x.dtype, architecture)
    copied = width // heads - matrices.columns
    out = x.new_empty(tokens, heads * (matrices.rows + copied))
    head_product[-(-tokens // tiles.side), -(-matrices.rows // tiles.side), heads](
        *(out, x, matrices.data, tokens, x.stride(0)),
        N=matrices.rows,
        K=matrices.columns,
        P=copied,
        SIDE=tiles.side,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=min(tiles.stages, 3),
        enable_fp_fusion=True,
    )
    return out


@triton.jit(do_not_specialize=["T"])
def head_product(
    out: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    T: tl.tensor,
    stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    P: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid [ceil(T / SIDE), ceil(N / SIDE), H]."""
    head = tl.program_id(2)
    tokens = (tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]).to(tl.int64)
    features = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    x += tokens * stride + head * (K + P)
    out += (tokens * tl.num_programs(2) + head) * (N + P)
    matrices += (head * N + features) * K
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    for first in range(0, K, DEPTH):
        terms = first + tl.arange(0, DEPTH)
        left = tl.load(x + terms[None, :], (tokens < T) & (terms[None, :] < K), 0.0)
        right = tl.load(matrices + terms[:, None], (features < N) & (terms[:, None] < K), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + features, sums, (tokens < T) & (features < N))
    if tl.program_id(1) == 0:
        for done in tl.static_range(0, P, SIDE):
            columns = done + tl.arange(0, SIDE)[None, :]
            copied = (tokens < T) & (columns < P)
            tl.store(out + N + columns, tl.load(x + K + columns, copied), copied)
