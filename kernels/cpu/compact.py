"""bfloat16 weights in 12 bits or fewer, with nothing lost. csrc/compact.h has the layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cpu.sizes import PANEL_ROWS, dense_elements, padded
from phalanx.kernels.cpu.stream import Stream
from phalanx.kernels.ops import Weight

COMPACT_SETS = ("avx512-bf16", "avx512", "avx2")
"""The others have few lanes, so unpacking may cost them more than it saves."""

_COLUMNS = range(32, 1 << 19, 32)
_LEAST_WEIGHTS = 1 << 17
"""Reading a smaller matrix takes little longer than starting its product."""
_MOST_BITS = 12.125
"""A matrix that needs more has so many exceptions that they slow its products down."""
_HEADER_BYTES = 32


@dataclass(frozen=True)
class CompactWeight(Weight):
    """`data` is bytes, and their number depends on the values."""


def pack_compact(stream: Stream, matrix: Tensor, memory: Callable[[int, torch.dtype], Tensor]) -> Tensor | None:
    """The `data` for a bfloat16 matrix, taken from `memory`. None if the matrix is better left in plain panels."""
    rows, columns = matrix.shape
    if columns not in _COLUMNS or rows * columns < _LEAST_WEIGHTS:
        return None
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    headers = torch.empty(padded(rows) // PANEL_ROWS, _HEADER_BYTES, dtype=torch.uint8, device="cpu")
    planned = torch.empty(1, dtype=torch.int64, device="cpu")
    arguments = matrix, rows, columns, matrix.stride(0), headers
    stream.call("plan_compact", *arguments, planned)
    if 8 * ((size := int(planned)) - headers.nbytes) > _MOST_BITS * dense_elements(rows, columns):
        return None
    stream.call("pack_compact", *arguments, size, data := memory(size, torch.uint8))
    return data


def kernel_for(name: str, weight: Weight) -> str:
    return f"{name}_compact" if isinstance(weight, CompactWeight) else name
