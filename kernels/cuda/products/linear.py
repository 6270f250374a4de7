"""A matrix product whose rows do not depend on the batch. cuBLAS chooses its order of summation by the row count.

Shapes: x is [T, K], the weight is [N, K], the bias is [N] or absent, and out is [T, N]. All are contiguous, and any
    may hold more than 2^31 elements.
Order: one float32 sum for each output, over K in ascending tiles; then the bias; then one rounding. The tiles depend
    on the type and the GPU alone, so every batch, and every share of a weight's rows, is summed alike.
Speed: in decode, the bandwidth that N / SIDE programs can draw, because K is never split. In prefill, the tensor
    cores, fed by tiles that are smaller than cuBLAS's.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.ops import Weight

# Programs that run together cover this many tiles of tokens, and so find each other's weights in L2.
_BAND = tl.constexpr(8)


@dataclass(frozen=True)
class Tiles:
    """A program makes a square of the output, `depth` terms of each sum at a time."""

    side: int
    depth: int
    warps: int
    stages: int


def choose_tiles(dtype: torch.dtype, architecture: int) -> Tiles:
    if dtype == torch.float32 or architecture < 80:
        return Tiles(side=32, depth=16, warps=4, stages=2)
    # Larger tiles would suit prefill, but in decode few weights have enough of them to occupy the GPU.
    return Tiles(side=64, depth=64, warps=4, stages=5)


def invariant_linear(x: Tensor, weight: Weight, architecture: int) -> Tensor:
    """`Ops.linear`, on the calling thread's current GPU."""
    tokens = x.shape[0]
    out = x.new_empty(tokens, weight.rows)
    tiles = choose_tiles(x.dtype, architecture)
    if programs := -(-tokens // tiles.side) * -(-weight.rows // tiles.side):
        product[(programs,)](
            *(out, x, weight.data, weight.bias, tokens, weight.rows, weight.columns),
            SIDE=tiles.side,
            DEPTH=tiles.depth,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,
        )
    return out


@triton.jit(do_not_specialize=["T"])
def product(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid [ceil(T / SIDE) * ceil(N / SIDE)]."""
    band_programs = _BAND * tl.cdiv(N, SIDE)
    band_start = tl.program_id(0) // band_programs * _BAND
    band_height = tl.minimum(tl.cdiv(T, SIDE) - band_start, _BAND)
    within = tl.program_id(0) % band_programs
    tokens = (band_start + within % band_height) * SIDE + tl.arange(0, SIDE)[:, None]
    features = within // band_height * SIDE + tl.arange(0, SIDE)[None, :]

    terms = tl.arange(0, DEPTH)
    x += tokens.to(tl.int64) * K + terms[None, :]
    weight += features.to(tl.int64) * K + terms[:, None]
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    for first in range(0, K, DEPTH):
        left = tl.load(x + first, (tokens < T) & (terms[None, :] < K - first), 0.0)
        right = tl.load(weight + first, (features < N) & (terms[:, None] < K - first), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + features, features < N, 0.0).to(tl.float32)
    tl.store(out + tokens.to(tl.int64) * N + features, sums, (tokens < T) & (features < N))
