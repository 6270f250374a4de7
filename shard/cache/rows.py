"""A cache as the mirror sees it: a *row* of bytes for each slot under each head, laid out as [heads, slots].

A row has all the layers of a block, and is the same on every back end.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.cpu.memory import reserve
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import KVCache, KVLayers, Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.spec import VectorSpec

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, it takes no memory until it is written."""
    return reserve(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)


class HeadRows:
    """Keys and values of one shape. Their layout belongs to the back end, so its ops copy them."""

    def __init__(self, layers: Sequence[Sequence[KVCache]], ops: Ops) -> None:
        """`layers` has each layer's cache for each run of heads."""
        self._ops = ops
        self.runs = [KVLayers(run) for run in zip(*layers, strict=True)]

    def views(self, buffer: Tensor, slots: int) -> Sequence[Tensor]:
        """Views the start of a byte buffer as the rows of that many slots, for `read` and `write`."""
        dtype, shapes = self._ops.cache_dtype, [run.rows_shape(slots) for run in self.runs]
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        parts = zip(shapes, buffer[: sum(sizes)].split(sizes), strict=True)
        return [part.view(dtype).view(shape) for shape, part in parts]

    def read(self, slots: Tensor, views: Sequence[Tensor]) -> None:
        for run, rows in zip(self.runs, views, strict=True):
            self._ops.copy_out(run, slots, rows)

    def write(self, blocks: Tensor, views: Sequence[Tensor]) -> None:
        """Fills whole blocks."""
        for run, rows in zip(self.runs, views, strict=True):
            self._ops.copy_in(run, blocks, rows)


class VectorRows:
    """Latents and indexers' keys. All vectors of one width share a tensor, so one torch call copies every layer's.

    It has the methods of `HeadRows`.
    """

    def __init__(self, specs: Sequence[VectorSpec], device: torch.device, num_blocks: int) -> None:
        dtype, counts = specs[0].dtype, Counter(width for spec in specs for width in spec.widths)
        tensors = {width: empty((n, num_blocks * BLOCK_SIZE, width), dtype, device) for width, n in counts.items()}
        unused = {width: iter(tensor) for width, tensor in tensors.items()}
        self.caches = [[VectorCache(next(unused[width])) for width in spec.widths] for spec in specs]
        """For each layer, a cache for each of its widths."""
        # Torch copies by the element, so the widest integer is the fastest. It also has ops that FP8 lacks.
        self._word = _WORDS[math.gcd(8, *(width * dtype.itemsize for width in counts))]
        self._tensors = [tensor.view(self._word) for tensor in tensors.values()]

    def views(self, buffer: Tensor, slots: int) -> Sequence[Tensor]:
        sizes = [len(tensor) * tensor.shape[2] for tensor in self._tensors]
        rows = buffer[: slots * sum(sizes) * self._word.itemsize].view(self._word).view(slots, -1)
        parts = zip(self._tensors, rows.split(sizes, 1), strict=True)
        return [part.unflatten(1, (len(tensor), -1)).transpose(0, 1) for tensor, part in parts]

    def read(self, slots: Tensor, views: Sequence[Tensor]) -> None:
        for tensor, rows in zip(self._tensors, views, strict=True):
            torch.index_select(tensor, 1, slots, out=rows)

    def write(self, blocks: Tensor, views: Sequence[Tensor]) -> None:
        for tensor, rows in zip(self._tensors, views, strict=True):
            tensor.unflatten(1, (-1, BLOCK_SIZE))[:, blocks] = rows.unflatten(1, (-1, BLOCK_SIZE))
