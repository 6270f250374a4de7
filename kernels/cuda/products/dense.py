"""The candidates for products with dense weights, and with a router's float32 matrix.

Unsplit tiles all sum a row in the same order. That they also round alike is the hardware's doing, and narrow tiles use
other instructions than wide ones. So a deterministic default is one tile, and the others serve only once the chooser
has compared their bits with it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from phalanx.kernels.cuda.products.row_linear import dense_product, float32_product
from phalanx.kernels.cuda.products.tiling import ProductGpu, Tile
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.ops import Weight
from phalanx.kernels.tuning.menus import Candidate

_WITHOUT_TENSOR_CORES = Tile(32, 32, 16, stages=2)


def dense_candidates(gpu: ProductGpu) -> list[Candidate]:
    cublas = Candidate("cublas", _cublas)
    if not has_tensor_cores(gpu.dtype, gpu.architecture):
        return _tiled("dense", dense_product, gpu, [_WITHOUT_TENSOR_CORES]) if gpu.deterministic else [cublas]
    # 4,096 outputs are 128 narrow programs, about one for each multiprocessor. Long steps keep its loads in flight.
    narrow = Tile(16, 32, 256, stages=6 if gpu.is_roomy else 4)
    small, square = Tile(16, 64, 128, stages=5 if gpu.is_roomy else 4), Tile(64, 64, 64, stages=5)
    large = [Tile(128, 128, 64, stages=3, warps=8 if gpu.architecture >= 120 else 4)]
    # Where both operands pass through registers, a larger tile would spill.
    if 90 <= gpu.architecture < 120 and gpu.has_eight_warps:
        large.append(Tile(128, 256, 64, stages=3, warps=8))
    if gpu.deterministic:
        batch = Tile(32, 32, 128, stages=6 if gpu.is_roomy else 4)
        return _tiled("dense", dense_product, gpu, [square, narrow, small, batch, *large])
    tiles = [narrow, small, replace(small, resident=2), replace(square, resident=2), large[-1]]
    return [cublas, *_tiled("dense", dense_product, gpu, tiles)]


def router_candidates(gpu: ProductGpu, without_tensor_cores: Candidate) -> list[Candidate]:
    """Tiles stay below 64 features, where no architecture takes the paths of triton_bugs.py."""
    cublas = Candidate("cublas", lambda x, matrix: functional.linear(x.float(), matrix))
    if not has_tensor_cores(gpu.dtype, gpu.architecture):
        return [without_tensor_cores] if gpu.deterministic else [without_tensor_cores, cublas]
    # Each step has a sum of its own, so all tiles have one depth.
    small, large = Tile(16, 16, 64, stages=8, warps=2), Tile(128, 32, 64, stages=3)
    if gpu.deterministic:
        return _tiled("tf32", float32_product, gpu, [Tile(32, 32, 64, stages=6), small, large])
    tiles = [replace(small, resident=2), replace(large, resident=2)]
    return [without_tensor_cores, cublas, *_tiled("tf32", float32_product, gpu, tiles)]


def _cublas(x: Tensor, weight: Weight) -> Tensor:
    return functional.linear(x, weight.data, weight.bias)


def _tiled(prefix: str, product: Callable[..., Tensor], gpu: ProductGpu, tiles: list[Tile]) -> list[Candidate]:
    """In deterministic mode the first tile is the default, which takes every size."""
    first, *rest = (
        Candidate(f"{prefix}-{tile}", partial(product, gpu, tile), gpu.deterministic, sizes=tile.sizes)
        for tile in tiles
    )
    return [replace(first, sizes=range(2**62)) if gpu.deterministic else first, *rest]
