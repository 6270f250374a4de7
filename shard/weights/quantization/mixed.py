"""Gives one coding to matrices that one kernel must read, when a checkpoint has quantised them differently.

No value changes while the codes can be kept: a 4-bit code is also an 8-bit one, and a group can be cut into smaller
ones, and an FP8 row's scale can become that of each of its groups. Otherwise the matrices become dense, and are rounded
to the model's type like any other.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from phalanx.host.logs import log
from phalanx.kernels.quantized import Quantized


class Coding(NamedTuple):
    bits: int
    group_size: int
    is_float: bool
    stored_columns: int
    has_sources: bool
    has_row_scales: bool
    is_symmetric: bool

    @property
    def name(self) -> str:
        if not self.is_float:
            return f"int{self.bits}"
        return "FP8" if self.bits == 8 else "NVFP4" if self.has_row_scales else "MXFP4"


def coding_of(matrix: Tensor | Quantized) -> Coding | None:
    """None for a dense matrix."""
    if isinstance(matrix, Tensor):
        return None
    extras = matrix.sources is not None, matrix.row_scales is not None, matrix.is_symmetric
    return Coding(matrix.bits, matrix.group_size, matrix.is_float, matrix.stored_columns, *extras)


def common_coding(codings: Collection[Coding | None]) -> Coding | None:
    """The most compact coding that holds each of these exactly. None if only a dense matrix does."""
    coded = [coding for coding in codings if coding]
    # Minifloats of different formats have different fields, or different scales.
    kinds = {(coding.is_float and coding.name, coding.stored_columns, coding.has_sources) for coding in coded}
    if len(coded) < len(codings) or len(kinds) > 1:
        return None
    return coded[0]._replace(
        bits=max(coding.bits for coding in coded),
        group_size=min(coding.group_size for coding in coded),
        has_row_scales=all(coding.has_row_scales for coding in coded),
        # A 4-bit code's zero is not in the middle of 8 bits.
        is_symmetric=all(coding.is_symmetric and coding.bits == coded[0].bits for coding in coded),
    )


def warn_of_widening(what: str, codings: Collection[Coding | None]) -> None:
    """For matrices that have no coding in common. A model's layers repeat, and each message is logged once."""
    if any(codings):
        names = sorted({coding.name if coding else "dense" for coding in codings})
        _warn_once(
            f"{what} run as one matrix, and the checkpoint has them as {' and '.join(names)}"
            f"{' in different orders' if len(names) == 1 else ''}. They are held dense, which takes more memory than "
            "their files do. Quantise them alike to avoid that."
        )


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def recode(matrix: Tensor | Quantized, coding: Coding | None) -> Tensor | Quantized:
    """`coding` is from `common_coding`."""
    if isinstance(matrix, Tensor) or coding_of(matrix) == coding:
        return matrix
    if not coding:
        return matrix.dense()
    if matrix.row_scales is not None and not coding.has_row_scales:
        matrix = replace(matrix, scales=matrix.scales * matrix.row_scales[:, None], row_scales=None)
    cuts = matrix.group_size // coding.group_size
    zeros, scales = (part.repeat_interleave(cuts, 1) for part in (matrix.zeros, matrix.scales))
    stored = matrix.stored if matrix.bits == coding.bits else matrix.codes
    return replace(
        matrix, stored=stored, zeros=zeros, scales=scales, bits=coding.bits, is_symmetric=coding.is_symmetric
    )
