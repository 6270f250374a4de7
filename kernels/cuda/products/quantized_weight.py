"""How a quantised matrix lies on the GPU. `phalanx plan` imports this module where Triton may be missing."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.uploads import upload

LANES = 4
"""The threads that share a row of a tensor core's left operand."""
# Every tile's height divides this, so that loads of weights need no mask.
_ROW_MULTIPLE = 128


@dataclass(frozen=True)
class PackedWeight(Weight):
    """`data` is int32 [steps, padded rows, words]. A step is `depth` columns, so a tile is one stretch of memory.

    A row's columns are dealt to LANES threads, a pair at a time, as a tensor core wants them, and each thread's words
    lie together. In a word, even codes fill the low half and odd ones the high half, so one mask takes out a pair.
    Beside its codes, a matrix takes 4 bytes for each group of each row.
    """

    groups: Tensor  # int32 [any, padded rows, the groups in a step]: a float16 scale, and above it the zero
    sources: Tensor | None
    bits: int
    group_size: int
    depth: int


def pack_weight(matrix: Quantized, bias: Tensor | None, device: torch.device, depth: int) -> PackedWeight:
    """Shuffles on the device, which for a moment holds about three bytes for each code."""
    spare_rows = -matrix.rows % _ROW_MULTIPLE
    codes = functional.pad(matrix.codes_on(device), (0, -matrix.stored_columns % depth, 0, spare_rows))
    rows = len(codes)
    codes = codes.reshape(rows, -1, depth // (LANES * 2), LANES, 2).permute(1, 0, 3, 2, 4)
    codes = codes.reshape(-1, 16 // matrix.bits, 2).transpose(1, 2)
    if matrix.bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    words = codes.flatten().view(torch.int32).view(-1, rows, depth * matrix.bits // 32)

    in_step = -(-depth // matrix.group_size)
    halves = upload(matrix.scales, device).view(torch.int16), upload(matrix.zeros, device).to(torch.int16)
    groups = torch.stack(halves, -1).view(torch.int32)[..., 0]
    groups = functional.pad(groups, (0, -groups.shape[1] % in_step, 0, spare_rows))
    groups = groups.reshape(rows, -1, in_step).transpose(0, 1).contiguous()
    sources = None if matrix.sources is None else matrix.sources.to(device, copy=True)
    return PackedWeight(
        words, bias, matrix.rows, matrix.columns, groups, sources, matrix.bits, matrix.group_size, depth
    )
