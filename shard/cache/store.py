"""The tensors of a rank's cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import KVCache, Ops
from phalanx.shard.cache.rows import HeadRows, VectorRows, empty
from phalanx.shard.cache.spec import BlockShape, CachePlan, CacheSpec, VectorSpec

_ALIGNMENT = 64


class CacheStore:
    """Holds one group's worth of caches for each shape. The j-th layer of a group uses the j-th, in its own blocks."""

    def __init__(self, plan: CachePlan, ops: Ops, num_blocks: int) -> None:
        self.plan = plan
        self.rows: Sequence[HeadRows | VectorRows]
        """For each of `plan.shapes`, the cache as the mirror sees it."""
        self.tensors: list[Tensor]
        """All of the cache's memory. The first dimension of each is the block."""
        self._caches: dict[int, tuple[int, Sequence[KVCache]]] = {}
        self._vectors: dict[int, Sequence[VectorCache]] = {}
        if plan.has_vectors:
            specs = [spec for spec in plan.shapes[0].layers if isinstance(spec, VectorSpec)]
            vectors = VectorRows(specs, ops.device, num_blocks)
            self.rows, self._vectors = [vectors], dict(zip(plan.layers[0], vectors.caches, strict=True))
            self.tensors = [cache.vectors.view(num_blocks, -1) for layer in vectors.caches for cache in layer]
            return
        if len(plan.shapes) == 1:
            layers = [[ops.new_cache(num_blocks, *run) for run in layer] for layer in _runs(plan.shapes[0])]
            self.tensors = [tensor for layer in layers for cache in layer for tensor in (cache.keys, cache.values)]
            by_shape = [layers]
        else:
            memory, by_shape = _overlay(plan.shapes, ops, num_blocks)
            self.tensors = [memory.view(ops.cache_dtype)]
        self.rows = [HeadRows(layers, ops) for layers in by_shape]
        for group, (indices, shape) in enumerate(zip(plan.layers, plan.shape_numbers, strict=True)):
            self._caches |= {index: (group, own) for index, own in zip(indices, by_shape[shape], strict=False)}

    def for_layer(self, index: int) -> tuple[int, Sequence[KVCache]]:
        """The layer's group, and its cache for each run of heads."""
        return self._caches[index]

    def vectors_for(self, index: int) -> Sequence[VectorCache]:
        """The layer's cache for each of its `VectorSpec.widths`. All such layers are in group 0."""
        return self._vectors[index]


def _runs(shape: BlockShape) -> list[list[tuple[int, int]]]:
    """For each layer, the number and the size of the heads in each run."""
    return [[(len(run), spec.head_size) for run in spec.runs] for spec in shape.layers if isinstance(spec, CacheSpec)]


def _overlay(shapes: Sequence[BlockShape], ops: Ops, num_blocks: int) -> tuple[Tensor, list[list[list[KVCache]]]]:
    """Lays every shape's caches over the same bytes, so that a block can serve any group."""

    def room(run: tuple[int, int]) -> int:
        return -(-ops.block_bytes(*run) // _ALIGNMENT) * _ALIGNMENT

    block_bytes = max(sum(room(run) for layer in _runs(shape) for run in layer) for shape in shapes)
    memory, by_shape = empty((num_blocks, block_bytes), torch.uint8, ops.device), []
    for shape in shapes:
        start, layers = 0, list[list[KVCache]]()
        for layer in _runs(shape):
            layers.append([])
            for run in layer:
                layers[-1].append(ops.cache_in(memory[:, start : start + ops.block_bytes(*run)], *run))
                start += room(run)
        by_shape.append(layers)
    return memory, by_shape
