"""The candidates for products with weights of 4-bit or 8-bit integers, and their launches.

A launch depends on shapes alone, so a CUDA graph can replay it. By default the number of tokens picks one of a few
tiles, all of which are compiled when a weight is loaded. In deterministic mode the default is one tile, and nothing
is split.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.products import libraries
from phalanx.kernels.cuda.products import quantized_kernels as kernels
from phalanx.kernels.cuda.products.quantized_weight import PackedWeight, pack_weight
from phalanx.kernels.cuda.products.tiling import Tile, join_parts, new_parts, tile_for
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.tuning.menus import Candidate


def choose_tiles(dtype: torch.dtype, architecture: int) -> list[Tile]:
    """In ascending order of tokens. Sized to stay in registers, and in the 99 KiB of shared memory of sm_86."""
    if not has_tensor_cores(dtype, architecture):
        return [Tile(16, 64, 32, stages=2, resident=4)]
    largest = Tile(256 if architecture == 90 else 128, 128, 64, stages=3, warps=8, resident=1)
    if triton_bugs.races_with_eight_warps(architecture):
        largest = Tile(256, 64, 64, stages=3, resident=2)
    return [Tile(16, 128, 64, stages=4, resident=4), Tile(64, 128, 64, stages=3, resident=2), largest]


def _path(tile: Tile) -> str:
    return f"quantized_linear:{tile.tokens}"


class QuantizedLinear:
    """Works on the calling thread's current GPU."""

    def __init__(
        self,
        dtype: torch.dtype,
        architecture: int,
        multiprocessors: int,
        deterministic: bool,
        avoided: Collection[str] = (),
    ) -> None:
        self._avoided = avoided
        self._unbuilt: dict[str, str] = {}
        self._dtype = dtype
        self._multiprocessors = multiprocessors
        self._deterministic = deterministic
        self._tiles = tiles = choose_tiles(dtype, architecture)
        self._depth = tiles[0].depth
        # With a deep pipeline, a decode may not need a split, and the launch that joins its parts.
        self._others = [Tile(16, 64, 64, stages=8), Tile(16, 32, 64, stages=8, warps=2)] if len(tiles) > 1 else []
        if deterministic:
            self._tiles = [Tile(64, 64, 64, stages=4) if self._others else replace(tiles[0], resident=0)]
            self._others += [replace(tile, resident=0) for tile in tiles[1:]]
        self._awaits_products = triton_bugs.overwrites_operands(architecture)

    @property
    def tiles(self) -> list[Tile]:
        """Any tile can take any number of tokens, so the others stand in for one that is avoided."""
        return [tile for tile in self._tiles if _path(tile) not in self._avoided] if self._avoided else self._tiles

    def paths(self) -> dict[str, tuple[int, ...]]:
        """For each tile, the fewest tokens that choose it, which are split most, and enough for a second tile."""
        fewest = [1, *(2 * tile.tokens + 1 for tile in self._tiles)]
        return {_path(tile): (least, tile.tokens + 3) for tile, least in zip(self._tiles, fewest, strict=False)}

    def pack(self, matrix: Quantized, bias: Tensor | None, device: torch.device) -> PackedWeight:
        return pack_weight(matrix, bias, device, self._depth)

    def compile(self, weight: PackedWeight) -> dict[str, str]:
        """Launches every kernel that the weight can need on an empty grid. Returns the paths that fail, and why."""
        nothing = torch.empty(0, weight.columns, dtype=self._dtype, device=weight.data.device)
        for tile in self.tiles:
            try:
                if _path(tile) not in self._unbuilt:
                    self._launch(tile, nothing, weight)
            except Exception as error:
                self._unbuilt[_path(tile)] = f"{type(error).__name__}: {error}"
        return self._unbuilt

    def candidates(self) -> list[Candidate]:
        invariant = self._deterministic
        tiles = self._others if invariant or len(self._tiles) == 1 else [*self.tiles, *self._others]
        offered = [
            Candidate("by-tokens", self.multiply, invariant),
            *(Candidate(f"packed-{tile}", partial(self._launch, tile), invariant, sizes=tile.sizes) for tile in tiles),
        ]
        library = Candidate("widened-cublas", _widened, sizes=libraries.LONG_PREFILLS)
        return offered if invariant else [*offered, library]

    def multiply(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """`Ops.linear`."""
        return self._launch(tile_for(len(x), self.tiles), x, weight)

    def _launch(self, tile: Tile, x: Tensor, weight: PackedWeight) -> Tensor:
        x = _stored(x, weight)
        tokens, columns = x.shape
        steps, padded_rows, _ = weight.data.shape
        out, splits = x.new_empty(tokens, weight.rows), tile.splits(tokens, weight.rows, columns, self._multiprocessors)
        parts = new_parts(out, splits)
        kernels.packed_product[tile.programs(tokens, weight.rows), splits](
            *(out, parts, x, weight.data, weight.groups, weight.bias),
            *(tokens, weight.rows, padded_rows, columns, -(-steps // splits)),
            BITS=weight.bits,
            GROUP_SIZE=weight.group_size,
            DEPTH=weight.depth,
            FEATURES=tile.features,
            TOKENS=tile.tokens,
            AWAIT_PRODUCTS=self._awaits_products,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )
        return join_parts(out, parts, weight.bias)


def _stored(x: Tensor, weight: PackedWeight) -> Tensor:
    return x if weight.sources is None else x.index_select(1, weight.sources)


def _widened(x: Tensor, weight: PackedWeight) -> Tensor:
    def widen(out: Tensor, first: int) -> None:
        (rows, columns), (steps, padded_rows, _) = out.shape, weight.data.shape
        kernels.widen_packed[steps, -(-rows // libraries.PIECE_ROWS)](
            *(out, weight.data, weight.groups, first, first + rows, padded_rows, columns),
            BITS=weight.bits,
            GROUP_SIZE=weight.group_size,
            DEPTH=weight.depth,
            FEATURES=libraries.PIECE_ROWS,
        )

    return libraries.widened_product(_stored(x, weight), weight, widen)
