"""Quantised weights on the CPU: what a packed one holds, and what a matrix must be before a kernel may read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cpu.stream import check
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import GROUP_SIZES, NVFP4_GROUP, Quantized
from phalanx.kernels.safe_linear import exponents


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """`data` is laid out as in csrc/codes.h."""

    coding: str
    """As in the names of kernels."""
    groups: int
    group_size: int
    sources: Tensor | None


def checked(matrix: Quantized) -> Quantized:
    """The matrix with contiguous zeros, its scales as csrc/codes.h holds them, and a copy of its sources to keep."""
    zeros, scales = matrix.zeros.contiguous(), matrix.scales.contiguous()
    rows, stored = matrix.stored.shape
    row_scales = None if matrix.row_scales is None else matrix.row_scales.contiguous()
    if row_scales is not None:
        check("row_scales", row_scales, torch.float32, rows)
        if not matrix.is_float:
            raise ValueError("Only minifloats can have row scales.")
    scales = _held_scales(matrix, scales)
    _, groups = check("scales", scales, scales.dtype, rows, None)
    check("zeros", zeros, torch.uint8, rows, groups)
    if matrix.bits not in (4, 8):
        raise ValueError(f"The CPU kernels take codes of 4 or 8 bits, not {matrix.bits}.")
    sizes = (NVFP4_GROUP,) if row_scales is not None and matrix.bits == 4 else GROUP_SIZES
    if not groups or stored % groups or matrix.group_size not in sizes:
        raise ValueError(f"{stored} columns are not {groups} groups of one of the sizes {sizes}.")
    sources = None if matrix.sources is None else matrix.sources.clone(memory_format=torch.contiguous_format)
    if sources is not None:
        check("sources", sources, torch.int32, stored)
        if sources.min() < 0 or sources.max() >= matrix.columns:
            raise ValueError(f"The sources must be among the {matrix.columns} columns of the input.")
    elif stored != matrix.columns:
        raise ValueError(f"{stored} stored columns need sources to take an input of {matrix.columns}.")
    return Quantized(matrix.stored, zeros, scales, matrix.bits, matrix.columns, sources, matrix.is_float, row_scales)


def _held_scales(matrix: Quantized, scales: Tensor) -> Tensor:
    is_nvfp4 = matrix.row_scales is not None and matrix.bits == 4
    dtype = torch.float8_e4m3fn if is_nvfp4 else torch.float32 if matrix.is_float else torch.float16
    check("scales", scales, dtype, None, None)
    if matrix.row_scales is None:
        return exponents(scales) if matrix.is_float and matrix.bits == 4 else scales
    if not is_nvfp4 and not (scales == 1).all():
        raise ValueError("8-bit minifloats with row scales must have the scale 1 in every group.")
    return scales
