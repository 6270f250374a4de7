"""The candidates for products with FP8, MXFP4 and NVFP4 weights.

A kernel either widens the weights, or rounds the activations and uses FP8 tensor cores. The second changes results
more, so it is only for checkpoints that were made for it. In deterministic mode such a weight always rounds, at every
batch size: the checkpoint and the architecture decide, and no timing does.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from phalanx.kernels.cuda.products import libraries
from phalanx.kernels.cuda.products.rounding import FP8_GROUP, Rounded
from phalanx.kernels.cuda.products.row_linear import group_of, rounded_product, widen_rows, widening_product
from phalanx.kernels.cuda.products.tiling import ProductGpu, Tile, tile_for
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.safe_linear import Codes
from phalanx.kernels.tuning.menus import Candidate

WIDENING_PATH, ROUNDING_PATH = "minifloat_linear", "fp8_linear"


def arrange(weight: Codes) -> Codes:
    """Puts the FP8 scales of one group together, as a tile and cuBLAS read them. Their shape stays [rows, groups]."""
    if weight.bits != 8 or weight.scales is None:
        return weight
    return replace(weight, scales=weight.scales.T.contiguous().T)


def can_round(weight: Codes) -> bool:
    return weight.bits == 8 and weight.sources is None and group_of(weight) in (0, FP8_GROUP)


class MinifloatLinear:
    """For all weights of one coding. It works on the calling thread's current GPU."""

    def __init__(
        self, gpu: ProductGpu, like: Codes, round_to_fp8: Callable[..., Rounded] | None, avoided: Collection[str]
    ) -> None:
        """Without `round_to_fp8`, every kernel widens."""
        self._gpu = gpu
        self._round_to_fp8 = round_to_fp8
        self._avoided = avoided
        self._widening = _widening_tiles(gpu, like)
        self._rounding = _rounding_tiles(gpu) if round_to_fp8 else []

    def paths(self) -> dict[str, list[int]]:
        """For each tile of the default, the fewest tokens that choose it, and enough for a second tile."""
        paths: dict[str, list[int]] = {}
        fewest = 1
        for tile in self._default_tiles():
            path = ROUNDING_PATH if self._rounds(fewest) else WIDENING_PATH
            paths.setdefault(path, []).extend([fewest, max(fewest, tile.tokens) + 3])
            fewest = 2 * tile.tokens + 1
        return paths

    def compile(self, weight: Codes) -> dict[str, str]:
        """Launches every kernel of the default on an empty grid. Returns the paths that fail, and why."""
        nothing, unbuilt, fewest = weight.data.new_empty(0, weight.columns, dtype=self._gpu.dtype), {}, 1
        for tile in self._default_tiles():
            path, run = (ROUNDING_PATH, self._round) if self._rounds(fewest) else (WIDENING_PATH, self._widen)
            try:
                run(tile, nothing, weight)
            except Exception as error:
                unbuilt[path] = f"{type(error).__name__}: {error}"
            fewest = 2 * tile.tokens + 1
        return unbuilt

    def candidates(self, weight: Codes) -> list[Candidate]:
        gpu, rounds = self._gpu, self._rounds(2**31)
        default = Candidate("by-tokens", self._default, gpu.deterministic, rounds)
        widening = [
            Candidate(f"widening-{tile}", partial(self._widen, tile), gpu.deterministic, sizes=tile.sizes)
            for tile in self._widening
        ]
        rounding = [
            Candidate(f"fp8-{tile}", partial(self._round, tile), gpu.deterministic, True, tile.sizes)
            for tile in self._rounding
        ]
        if gpu.deterministic:
            return [default, *(rounding if rounds else widening)[1:]]
        if not rounds:
            return [default, *widening, Candidate("widened-cublas", _widened, sizes=libraries.LONG_PREFILLS)]
        # A decode gains nothing from FP8 tensor cores, and rounding costs it a launch.
        decodes = [each for each, tile in zip(widening, self._widening, strict=True) if tile.tokens == 16]
        library = Candidate("scaled-mm", self._scaled, rounds_inputs=True)
        return [default, *decodes, *rounding, *[library] * libraries.takes_scaled(gpu, weight)]

    def _rounds(self, tokens: int) -> bool:
        is_wanted = self._gpu.deterministic or tokens > 2 * self._widening[0].tokens
        return bool(self._rounding) and is_wanted and ROUNDING_PATH not in self._avoided

    def _default_tiles(self) -> list[Tile]:
        if self._gpu.deterministic:
            return (self._rounding if self._rounds(1) else self._widening)[:1]
        return [self._widening[0], *self._rounding[:2]] if self._rounds(2**31) else self._widening[:3]

    def _default(self, x: Tensor, weight: Codes) -> Tensor:
        run = self._round if self._rounds(len(x)) else self._widen
        return run(tile_for(len(x), self._default_tiles()), x, weight)

    def _widen(self, tile: Tile, x: Tensor, weight: Codes) -> Tensor:
        return widening_product(self._gpu, tile, _stored(x, weight), weight)

    def _round(self, tile: Tile, x: Tensor, weight: Codes) -> Tensor:
        assert self._round_to_fp8
        return rounded_product(self._gpu, tile, self._round_to_fp8(x, group_of(weight)), weight)

    def _scaled(self, x: Tensor, weight: Codes) -> Tensor:
        assert self._round_to_fp8
        rounded = self._round_to_fp8(x, group := group_of(weight), libraries.BLOCK_TOKENS if group else 1)
        return libraries.scaled_product(rounded, weight)[: len(x)]


def _stored(x: Tensor, weight: Codes) -> Tensor:
    return x if weight.sources is None else torch.index_select(x, 1, weight.sources)


def _widened(x: Tensor, weight: Codes) -> Tensor:
    return libraries.widened_product(_stored(x, weight), weight, partial(widen_rows, weight))


def _widening_tiles(gpu: ProductGpu, like: Codes) -> list[Tile]:
    """The default's tiles come first: one in deterministic mode, and otherwise three that ascend."""
    group = group_of(like) if like.bits == 8 else 0
    if not has_tensor_cores(gpu.dtype, gpu.architecture):
        return [Tile(16, 64, 32, stages=2, resident=0 if gpu.deterministic else 4)]
    if group:
        # A step is a group, and its own sum takes as many registers as the total.
        small, stages = Tile(16, 64, group, stages=6 if group == FP8_GROUP else 8), 3 if group == FP8_GROUP else 4
        narrow, square, large = (
            replace(small, features=32, warps=2),
            Tile(64, 64, group, 4),
            Tile(128, 64, group, stages),
        )
    else:
        small, narrow = Tile(16, 64, 128, stages=6), Tile(16, 32, 256, stages=5, warps=2)
        square, large = Tile(64, 64, 128, stages=4), Tile(128, 128, 64, stages=3, warps=8 if gpu.has_eight_warps else 4)
    if gpu.deterministic:
        return [square, narrow, small, large]
    return [replace(small, resident=3), replace(square, resident=2), replace(large, resident=1), narrow, small]


def _rounding_tiles(gpu: ProductGpu) -> list[Tile]:
    """The default's tiles come first: one in deterministic mode, and otherwise two that ascend."""
    small, square = Tile(16, 64, FP8_GROUP, stages=8), Tile(64, 64, FP8_GROUP, stages=5)
    large = [Tile(128, 64, FP8_GROUP, stages=4), *[Tile(128, 128, FP8_GROUP, stages=3, warps=8)] * gpu.has_eight_warps]
    if gpu.deterministic:
        # On sm_90 and sm_100, Triton would widen a narrower tile to float16, whose sums have other bits.
        return [square, small, *large]
    return [replace(square, resident=2), *large]
