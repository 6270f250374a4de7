"""A product in which each head has its own matrix.

Shapes: x is [T, H, K + P], with `stride` elements from one token to the next. Matrices are contiguous [H, N, K], and
    out is contiguous [T, H, N + P]. The last P elements of each head are copied.
Order: one float32 sum for each output, over K in ascending tiles, so its bits depend on neither the batch nor the
    other heads.
Speed: in decode, launch latency. In prefill, the bandwidth of x and out, because the sums are short.
"""

# mypy: allow-untyped-decorators

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda.attention.splits import MixerTarget
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.latent import HeadMatrices
from phalanx.kernels.tuning.menus import Candidate


class HeadTile(NamedTuple):
    tokens: int
    features: int
    depth: int


def offer(dtype: torch.dtype, target: MixerTarget) -> list[Candidate]:
    def candidate(tile: HeadTile) -> Candidate:
        # With fewer tokens, sm_90 and sm_100 use other instructions, which do not promise the same bits.
        return Candidate("x".join(map(str, tile)), functools.partial(head_linear, tile), tile.tokens >= 32)

    if not has_tensor_cores(dtype, target.architecture):
        return [candidate(HeadTile(32, 32, 16))]
    offered = [
        candidate(HeadTile(64, 64, 64)),
        replace(candidate(HeadTile(64, 128, 64)), sizes=range(65, 2**62)),
        replace(candidate(HeadTile(16, 32, 128)), sizes=range(65)),
    ]
    return [each for each in offered if each.invariant or not target.deterministic]


def head_linear(tile: HeadTile, x: Tensor, matrices: HeadMatrices) -> Tensor:
    """`Ops.head_linear`, on the calling thread's current GPU."""
    (tokens, width), heads = x.shape, matrices.heads
    copied = width // heads - matrices.columns
    out = x.new_empty(tokens, heads * (matrices.rows + copied))
    head_product[-(-tokens // tile.tokens), -(-matrices.rows // tile.features), heads](
        *(out, x, matrices.data, tokens, x.stride(0)),
        N=matrices.rows,
        K=matrices.columns,
        P=copied,
        TOKENS=tile.tokens,
        SIDE=tile.features,
        DEPTH=tile.depth,
        num_stages=3 if tile.depth > 16 else 2,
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
    TOKENS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid [ceil(T / TOKENS), ceil(N / SIDE), H]."""
    head = tl.program_id(2)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    features = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    x += tokens * stride + head * (K + P)
    out += (tokens * tl.num_programs(2) + head) * (N + P)
    matrices += (head * N + features) * K
    sums = tl.zeros([TOKENS, SIDE], tl.float32)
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
