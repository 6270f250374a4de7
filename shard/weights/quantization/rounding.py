"""Quantises a matrix while it loads, by rounding to the nearest code."""

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.quantized import GROUP_SIZES, Quantized, regroup

_VALUES_AT_ONCE = 1 << 17


def group_size_for(columns: int) -> int:
    return next((size for size in GROUP_SIZES if columns % size == 0), GROUP_SIZES[-1])


def quantize(matrix: Tensor, bits: int, size: int = 0, kept: slice = slice(None)) -> Quantized:
    """Symmetric, with a scale for each group of `size` in a row. Only the columns `kept` are returned."""
    (rows, columns), middle = matrix.shape, 2 ** (bits - 1)
    size = size or group_size_for(columns)
    codes = torch.empty(rows, columns, dtype=torch.uint8)
    scales = torch.empty(rows, -(-columns // size), dtype=torch.float16)
    for start in range(0, rows, step := max(1, _VALUES_AT_ONCE // columns)):
        part = slice(start, start + step)
        values = functional.pad(matrix[part].float(), (0, -columns % size)).unflatten(1, (-1, size))
        # Codes are rounded against the scale as it is stored. The floor is float16's smallest step.
        scales[part] = (values.abs().amax(-1) / (middle - 1)).clamp_(min=2**-24)
        rounded = (values / scales[part, :, None]).round_().clamp_(1 - middle, middle - 1)
        codes[part] = rounded.add_(middle).flatten(1)[:, :columns]
    zeros = torch.full(scales.shape, middle, dtype=torch.uint8)
    return regroup(codes[:, kept], zeros, scales, torch.arange(columns)[kept] // size, bits)
