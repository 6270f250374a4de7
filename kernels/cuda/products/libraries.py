"""Products by cuBLAS and CUTLASS, through torch. None of them promises a row the same bits in another batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.kernels.cuda.products.rounding import FP8_GROUP, Rounded
from phalanx.kernels.cuda.products.tiling import ProductGpu
from phalanx.kernels.ops import Weight
from phalanx.kernels.safe_linear import Codes

LONG_PREFILLS = range(256, 2**62)
"""With fewer tokens, writing and reading a widened matrix takes longer than the whole product."""
PIECE_ROWS = 128
"""A piece starts at a multiple of this."""
BLOCK_TOKENS = 4
"""With scales for groups, cuBLAS wants the tokens' scales of each group to start at a multiple of 16 bytes."""
_PIECE_BYTES = 128 << 20


def widened_product(x: Tensor, weight: Weight, widen: Callable[[Tensor, int], None]) -> Tensor:
    """`widen` fills a piece with the weight's rows, from the given one on. All pieces use one buffer."""
    tokens, columns = x.shape
    pieces = -(-weight.rows * columns * x.itemsize // _PIECE_BYTES)
    height = -(-weight.rows // (pieces * PIECE_ROWS)) * PIECE_ROWS
    out, buffer = x.new_empty(tokens, weight.rows), x.new_empty(min(height, weight.rows), columns)
    for first in range(0, weight.rows, height):
        rows, piece = slice(first, first + height), buffer[: weight.rows - first]
        widen(piece, first)
        # cuBLAS takes the stride of the output's rows, so nothing is copied.
        if weight.bias is None:
            torch.mm(x, piece.T, out=out[:, rows])
        else:
            torch.addmm(weight.bias[rows], x, piece.T, out=out[:, rows])
    return out


def takes_scaled(gpu: ProductGpu, weight: Codes) -> bool:
    """Whether `scaled_product` can take this FP8 weight, on a GPU that has FP8 tensor cores."""
    # Older torch has only bfloat16 results for scales by row.
    if gpu.dtype != torch.bfloat16 or weight.rows % 16 or weight.columns % 16:
        return False
    cuda = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
    return weight.scales is None or (weight.group_size == FP8_GROUP and gpu.architecture == 90 and cuda >= (12, 9))


def scaled_product(x: Rounded, weight: Codes) -> Tensor:
    """bfloat16. With scales for groups, x has a multiple of BLOCK_TOKENS tokens."""
    codes = weight.data.view(torch.float8_e4m3fn).T
    if weight.scales is None:
        assert weight.row_scales is not None
        scales = x.scales.view(-1, 1), weight.row_scales.view(1, -1)
        return torch._scaled_mm(x.codes, codes, *scales, weight.bias, out_dtype=torch.bfloat16)
    # Each row has its own scales here, so a shard's rows need not start at a block of the checkpoint's.
    out = torch._scaled_mm(x.codes, codes, x.scales.T, weight.scales.T, out_dtype=torch.bfloat16)
    return out if weight.bias is None else out.add_(weight.bias)
