"""A product in plain torch that holds no more memory than the tuned one: weights are widened a few rows at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.uploads import upload

# A piece should stay in a CPU's cache. On a GPU, each piece costs several launches.
_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 26


@dataclass(frozen=True)
class Codes(Weight):
    """`data` holds the codes of a `Quantized`. With 4 bits, each byte has an even column and above it the next.

    Minifloats have no zeros. Integers with none are symmetric: each zero is 2 ** (bits - 1).
    A scale of 4-bit minifloats is one byte, float32's exponent, so that MXFP4 keeps its size.
    With `row_scales`, 4-bit codes have E4M3 scales instead, and 8-bit codes have none.
    """

    zeros: Tensor | None
    scales: Tensor | None
    bits: int
    sources: Tensor | None
    is_float: bool
    row_scales: Tensor | None
    group_size: int


def keep_codes(matrix: Quantized, bias: Tensor | None, device: torch.device) -> Codes:
    scales: Tensor | None = matrix.scales
    if matrix.row_scales is None and matrix.is_float and matrix.bits == 4:
        scales = exponents(matrix.scales)
    elif matrix.row_scales is not None and matrix.bits == 8:
        scales = None
    has_zeros = not (matrix.is_float or matrix.is_symmetric)
    zeros, scales, sources, row_scales = (
        None if part is None else upload(part, device)
        for part in (matrix.zeros if has_zeros else None, scales, matrix.sources, matrix.row_scales)
    )
    coding = zeros, scales, matrix.bits, sources, matrix.is_float, row_scales, matrix.group_size
    return Codes(matrix.octets(device), bias, matrix.rows, matrix.columns, *coding)


def exponents(scales: Tensor) -> Tensor:
    """MXFP4's least scale, 2^-127, is subnormal, and becomes 0. Its NaN becomes infinity."""
    bits = scales.view(torch.int32)
    has_more = (bits & ~(255 << 23)).count_nonzero()
    if has_more and ((scales < 0) | ((scales >= 2**-126) & (bits % (1 << 23) != 0))).any():
        raise ValueError("The scales of 4-bit minifloats must be powers of two.")
    return (bits >> 23).byte()


def linear_in_pieces(x: Tensor, weight: Weight) -> Tensor:
    """`Ops.linear`, for `Codes` or for a [rows, columns] matrix of another type than x."""
    if isinstance(weight, Codes) and weight.sources is not None:
        x = x.index_select(1, weight.sources)
    height = max((_CPU_PIECE if x.is_cpu else _GPU_PIECE) // weight.columns, 1)
    pieces = []
    for start in range(0, weight.rows, height):
        rows = slice(start, start + height)
        bias = None if weight.bias is None else weight.bias[rows]
        pieces.append(functional.linear(x, _values(weight, rows).to(x.dtype), bias))
    return torch.cat(pieces, 1)


def _values(weight: Weight, rows: slice) -> Tensor:
    data = weight.data[rows]
    if not isinstance(weight, Codes):
        return data
    codes = data if weight.bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)
    scales = codes.new_ones(len(codes), 1, dtype=torch.float32) if weight.scales is None else weight.scales[rows]
    usual = 0 if weight.is_float else 2 ** (weight.bits - 1)
    zeros = torch.full_like(scales, usual, dtype=torch.uint8) if weight.zeros is None else weight.zeros[rows]
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).view(torch.float32)
    row_scales = None if weight.row_scales is None else weight.row_scales[rows]
    return Quantized(codes, zeros, scales, weight.bits, codes.shape[1], None, weight.is_float, row_scales).dense()
