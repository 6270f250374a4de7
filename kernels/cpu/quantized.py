"""Quantised weights on the CPU: what a packed one holds, and what a matrix must be before a kernel may read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cpu.stream import check
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import GROUP_SIZES, Quantized

HEADER_BYTES = 4
"""For the scale and the zero of one row's group."""


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """`data` is laid out as in csrc/codes.h."""

    coding: str
    """As in the names of kernels."""
    groups: int
    group_size: int
    sources: Tensor | None


def checked(matrix: Quantized) -> Quantized:
    """The matrix with contiguous parts, and with a copy of its sources, which a weight keeps."""
    codes, zeros, scales = (part.contiguous() for part in (matrix.codes, matrix.zeros, matrix.scales))
    rows, stored = check("codes", codes, torch.uint8, None, None)
    _, groups = check("scales", scales, torch.float32 if matrix.is_float else torch.float16, rows, None)
    check("zeros", zeros, torch.uint8, rows, groups)
    if matrix.bits not in (4, 8):
        raise ValueError(f"The CPU kernels take codes of 4 or 8 bits, not {matrix.bits}.")
    if not groups or stored % groups or matrix.group_size not in GROUP_SIZES:
        raise ValueError(f"{stored} columns are not {groups} groups of one of the sizes {GROUP_SIZES}.")
    sources = None if matrix.sources is None else matrix.sources.clone(memory_format=torch.contiguous_format)
    if sources is not None:
        check("sources", sources, torch.int32, stored)
        if sources.min() < 0 or sources.max() >= matrix.columns:
            raise ValueError(f"The sources must be among the {matrix.columns} columns of the input.")
    elif stored != matrix.columns:
        raise ValueError(f"{stored} stored columns need sources to take an input of {matrix.columns}.")
    return Quantized(codes, zeros, scales, matrix.bits, matrix.columns, sources, matrix.is_float)
