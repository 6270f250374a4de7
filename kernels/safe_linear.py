"""A product in plain torch that holds no more memory than the tuned one: weights are widened a few rows at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized

# A piece should stay in a CPU's cache. On a GPU, each piece costs several launches.
_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 26


@dataclass(frozen=True)
class Codes(Weight):
    """`data` holds the codes of a `Quantized`. With 4 bits, each byte has an even column and above it the next.

    Minifloats have no zeros. A scale of 4-bit minifloats is one byte, float32's exponent, so that MXFP4 keeps its size.
    """

    zeros: Tensor | None
    scales: Tensor
    bits: int
    sources: Tensor | None
    is_float: bool


def keep_codes(matrix: Quantized, bias: Tensor | None, device: torch.device) -> Codes:
    codes = matrix.codes if matrix.bits == 8 else matrix.codes[:, 0::2] | matrix.codes[:, 1::2] << 4
    scales = _exponents(matrix.scales) if matrix.is_float and matrix.bits == 4 else matrix.scales
    codes, scales = (part.to(device, copy=True).contiguous() for part in (codes, scales))
    zeros = None if matrix.is_float else matrix.zeros.to(device, copy=True).contiguous()
    sources = None if matrix.sources is None else matrix.sources.to(device, copy=True)
    return Codes(codes, bias, matrix.rows, matrix.columns, zeros, scales, matrix.bits, sources, matrix.is_float)


def _exponents(scales: Tensor) -> Tensor:
    """MXFP4's least scale, 2^-127, is subnormal, and becomes 0. Its NaN becomes infinity."""
    bits = scales.view(torch.int32)
    if ((scales < 0) | ((scales >= 2**-126) & (bits % (1 << 23) != 0))).any():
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
    scales = weight.scales[rows]
    zeros = torch.zeros_like(scales, dtype=torch.uint8) if weight.zeros is None else weight.zeros[rows]
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).view(torch.float32)
    return Quantized(codes, zeros, scales, weight.bits, codes.shape[1], None, weight.is_float).dense()
