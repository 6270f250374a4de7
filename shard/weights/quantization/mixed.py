"""Gives one coding to matrices that one kernel must read, when a checkpoint has quantised them differently.

No value changes while the codes can be kept: a 4-bit code is also an 8-bit one, and a group can be cut into smaller
ones. Otherwise the matrices become dense, and are rounded to the model's type like any other.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from phalanx.kernels.quantized import Quantized


class Coding(NamedTuple):
    bits: int
    group_size: int
    is_float: bool
    stored_columns: int
    has_sources: bool


def coding_of(matrix: Tensor | Quantized) -> Coding | None:
    """None for a dense matrix."""
    if isinstance(matrix, Tensor):
        return None
    return Coding(matrix.bits, matrix.group_size, matrix.is_float, matrix.codes.shape[1], matrix.sources is not None)


def common_coding(codings: Collection[Coding | None]) -> Coding | None:
    """The most compact coding that holds each of these exactly. None if only a dense matrix does."""
    coded = [coding for coding in codings if coding]
    # Minifloats of different widths have different fields.
    kinds = {(coding.is_float and coding.bits, coding.stored_columns, coding.has_sources) for coding in coded}
    if len(coded) < len(codings) or len(kinds) > 1:
        return None
    return coded[0]._replace(bits=max(c.bits for c in coded), group_size=min(c.group_size for c in coded))


def recode(matrix: Tensor | Quantized, coding: Coding | None) -> Tensor | Quantized:
    """`coding` is from `common_coding`."""
    if isinstance(matrix, Tensor) or coding_of(matrix) == coding:
        return matrix
    if not coding:
        return matrix.dense()
    cuts = matrix.group_size // coding.group_size
    zeros, scales = (part.repeat_interleave(cuts, 1) for part in (matrix.zeros, matrix.scales))
    return replace(matrix, zeros=zeros, scales=scales, bits=coding.bits)
