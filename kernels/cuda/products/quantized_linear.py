"""Chooses the tiles and splits of the product with a quantised weight, and launches it.

A launch depends on shapes alone, so a CUDA graph can replay it. The number of tokens picks one of a few tiles, all of
which are compiled when a weight is loaded. In deterministic mode there is one tile and no split, so every
batch runs the same code.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.products import quantized_kernels as kernels
from phalanx.kernels.cuda.products.quantized_weight import PackedWeight, pack_weight
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.quantized import Quantized

_MAX_SPLITS = 16
# A shorter split would spend its time filling the pipeline and writing its part.
_MIN_SPLIT_COLUMNS = 256
_ADD_FEATURES = 512


@dataclass(frozen=True)
class Tile:
    """One program's share of the output."""

    tokens: int
    features: int
    warps: int
    stages: int
    resident: int  # how many programs keep a multiprocessor busy

    @property
    def path(self) -> str:
        return f"quantized_linear:{self.tokens}"


def choose_tiles(dtype: torch.dtype, architecture: int, deterministic: bool) -> list[Tile]:
    """In ascending order of tokens. Sized to stay in registers, and in the 99 KiB of shared memory of sm_86."""
    if not has_tensor_cores(dtype, architecture):
        return [Tile(tokens=16, features=64, warps=4, stages=2, resident=4)]
    if deterministic:
        return [Tile(tokens=64, features=64, warps=4, stages=4, resident=2)]
    largest = Tile(tokens=256 if architecture == 90 else 128, features=128, warps=8, stages=3, resident=1)
    if triton_bugs.races_with_eight_warps(architecture):
        largest = Tile(tokens=256, features=64, warps=4, stages=3, resident=2)
    return [
        Tile(tokens=16, features=128, warps=4, stages=4, resident=4),
        Tile(tokens=64, features=128, warps=4, stages=3, resident=2),
        largest,
    ]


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
        self._max_splits = 1 if deterministic else _MAX_SPLITS
        self._tiles = choose_tiles(dtype, architecture, deterministic)
        self._depth = 64 if has_tensor_cores(dtype, architecture) else 32
        self._awaits_products = triton_bugs.overwrites_operands(architecture)

    @property
    def tiles(self) -> list[Tile]:
        """Any tile can take any number of tokens, so the others stand in for one that is avoided."""
        return [tile for tile in self._tiles if tile.path not in self._avoided] if self._avoided else self._tiles

    def paths(self) -> dict[str, tuple[int, ...]]:
        """For each tile, the fewest tokens that choose it, which are split most, and enough for a second tile."""
        fewest = [1, *(2 * tile.tokens + 1 for tile in self._tiles)]
        return {tile.path: (least, tile.tokens + 3) for tile, least in zip(self._tiles, fewest, strict=False)}

    def pack(self, matrix: Quantized, bias: Tensor | None, device: torch.device) -> PackedWeight:
        return pack_weight(matrix, bias, device, self._depth)

    def compile(self, weight: PackedWeight) -> dict[str, str]:
        """Launches every kernel that the weight can need on an empty grid. Returns the paths that fail, and why."""
        columns = weight.columns if weight.sources is None else len(weight.sources)
        nothing = torch.empty(0, columns, dtype=self._dtype, device=weight.data.device)
        for tile in self.tiles:
            try:
                if tile.path not in self._unbuilt:
                    self._launch(nothing, weight, tile, self._max_splits)
            except Exception as error:
                self._unbuilt[tile.path] = f"{type(error).__name__}: {error}"
        return self._unbuilt

    def multiply(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """`Ops.linear`."""
        if weight.sources is not None:
            x = x.index_select(1, weight.sources)
        tokens, columns = x.shape
        tiles = self.tiles
        # Two small tiles waste less than a large one that is mostly padding.
        tile = next((tile for tile in tiles if tokens <= 2 * tile.tokens), tiles[-1])
        wanted = tile.resident * self._multiprocessors // max(_programs(tokens, weight, tile), 1)
        return self._launch(x, weight, tile, max(min(wanted, columns // _MIN_SPLIT_COLUMNS, self._max_splits), 1))

    def _launch(self, x: Tensor, weight: PackedWeight, tile: Tile, splits: int) -> Tensor:
        tokens, columns = x.shape
        steps, padded_rows, _ = weight.data.shape
        out = x.new_empty(tokens, weight.rows)
        parts = x.new_empty(splits if splits > 1 else 0, tokens, weight.rows, dtype=torch.float32)
        kernels.packed_product[_programs(tokens, weight, tile), splits](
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
        if splits > 1:
            kernels.add_parts[tokens, -(-weight.rows // _ADD_FEATURES)](
                *(out, parts, weight.bias, weight.rows, splits),
                FEATURES=_ADD_FEATURES,
                MAX_SPLITS=_MAX_SPLITS,
                enable_fp_fusion=True,
            )
        return out


def _programs(tokens: int, weight: PackedWeight, tile: Tile) -> int:
    return -(-tokens // tile.tokens) * -(-weight.rows // tile.features)
