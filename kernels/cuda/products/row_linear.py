"""Launches the kernels of row_kernels.py. A launch depends on shapes alone, so a CUDA graph can replay it."""

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.products import row_kernels as kernels
from phalanx.kernels.cuda.products.rounding import Rounded
from phalanx.kernels.cuda.products.tiling import ProductGpu, Tile, join_parts, new_parts
from phalanx.kernels.ops import Weight
from phalanx.kernels.safe_linear import Codes

_WIDEN_FEATURES, _WIDEN_DEPTH = 32, 128


def coding_of(weight: Codes) -> str:
    return "fp8" if weight.bits == 8 else "mxfp4" if weight.row_scales is None else "nvfp4"


def group_of(weight: Codes) -> int:
    """0 if a whole row has one scale."""
    return 0 if weight.scales is None else weight.group_size


def dense_product(gpu: ProductGpu, tile: Tile, x: Tensor, weight: Weight) -> Tensor:
    out = x.new_empty(len(x), weight.rows)
    return _launch(gpu, tile, out, x.contiguous(), None, weight, weight.data, "plain")


def float32_product(gpu: ProductGpu, tile: Tile, x: Tensor, matrix: Tensor) -> Tensor:
    """`Ops.float_linear`, for a 16-bit x."""
    out, weight = matrix.new_empty(len(x), len(matrix)), Weight(matrix, None, *matrix.shape)
    return _launch(gpu, tile, out, x.contiguous(), None, weight, matrix, "float32")


def widening_product(gpu: ProductGpu, tile: Tile, x: Tensor, weight: Codes) -> Tensor:
    """x has the weight's stored columns."""
    out = x.new_empty(len(x), weight.rows)
    return _launch(gpu, tile, out, x.contiguous(), None, weight, _pairs(weight), coding_of(weight))


def rounded_product(gpu: ProductGpu, tile: Tile, x: Rounded, weight: Codes) -> Tensor:
    """x has the weight's groups, which are as long as the tile's steps."""
    out = x.codes.new_empty(len(x.codes), weight.rows, dtype=gpu.dtype)
    return _launch(gpu, tile, out, x.codes, x.scales, weight, weight.data.view(torch.float8_e4m3fn), "plain")


def widen_rows(weight: Codes, out: Tensor, first: int) -> None:
    """Fills `out` with the weight's rows from `first` on."""
    (rows, columns), pairs, group = out.shape, _pairs(weight), group_of(weight)
    depth = min(_WIDEN_DEPTH, group) if group and weight.bits == 8 else _WIDEN_DEPTH
    kernels.widen_rows[-(-columns // depth), -(-rows // _WIDEN_FEATURES)](
        *(out, pairs, *_scales(weight)),
        *(first, first + rows, weight.rows, columns, pairs.shape[1], _fp4_groups(weight)),
        CODING=coding_of(weight),
        GROUP=group,
        FEATURES=_WIDEN_FEATURES,
        DEPTH=depth,
    )


def _pairs(weight: Codes) -> Tensor:
    return weight.data.view(torch.uint16) if weight.bits == 8 else weight.data


def _scales(weight: Codes) -> tuple[Tensor | None, Tensor | None]:
    """Those of groups, and of rows. Before sm_89, Triton refuses a pointer to E4M3, so it gets NVFP4's as bytes."""
    groups = weight.scales
    return groups.view(torch.uint8) if groups is not None and weight.bits == 4 else groups, weight.row_scales


def _fp4_groups(weight: Weight) -> int:
    """0 for other weights, whose kernels need no such stride, and so share their code over more shapes."""
    return 2 * weight.data.shape[1] // weight.group_size if isinstance(weight, Codes) and weight.bits == 4 else 0


def _launch(
    gpu: ProductGpu,
    tile: Tile,
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Weight,
    data: Tensor,
    coding: str,
) -> Tensor:
    tokens, columns = x.shape
    splits = tile.splits(tokens, weight.rows, columns, gpu.multiprocessors)
    parts, steps = new_parts(out, splits), -(-columns // tile.depth)
    scales = _scales(weight) if isinstance(weight, Codes) else (None, None)
    kernels.product[tile.programs(tokens, weight.rows), splits](
        *(out, parts, x, x_scales, data, *scales, weight.bias),
        *(tokens, weight.rows, columns, data.shape[1], _fp4_groups(weight), -(-steps // splits)),
        CODING=coding,
        GROUP=group_of(weight) if isinstance(weight, Codes) else 0,
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        DEPTH=tile.depth,
        STAGES=tile.stages,
        AWAIT_PRODUCTS=triton_bugs.overwrites_operands(gpu.architecture),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # From sm_100 on, ptxas would spill from some small tiles, to save registers that no other program could use.
        maxnreg=255 if gpu.architecture >= 100 else None,
        enable_fp_fusion=True,
    )
    return join_parts(out, parts, weight.bias)
