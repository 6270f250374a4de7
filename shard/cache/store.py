"""The tensors of a rank's cache."""

from collections.abc import Sequence

from torch import Tensor

from phalanx.kernels.ops import KVCache, KVLayers, Ops
from phalanx.shard.cache.spec import CachePlan


class CacheStore:
    """Holds `plan.depth` layers' worth of tensors. The j-th layer of every group uses the j-th, in its own blocks.

    To the mirror, the store is *rows*: `plan.row_bytes` for each slot under each head, laid out as [heads, slots].
    """

    def __init__(self, plan: CachePlan, ops: Ops, num_blocks: int) -> None:
        self.plan, self._ops = plan, ops
        shape = plan.shape
        caches = [[ops.new_cache(num_blocks, len(r), shape.head_size) for r in shape.runs] for _ in range(plan.depth)]
        self.runs = [KVLayers(run) for run in zip(*caches, strict=True)]
        self.tensors = [tensor for layer in caches for cache in layer for tensor in (cache.keys, cache.values)]
        """The first dimension of each is the block."""
        self._by_layer = {
            layer: (group, own)
            for group, layers in enumerate(plan.layers)
            for layer, own in zip(layers, caches, strict=False)
        }

    def for_layer(self, index: int) -> tuple[int, Sequence[KVCache]]:
        """The layer's group, and its cache for each run of heads."""
        return self._by_layer[index]

    def row_views(self, buffer: Tensor, slots: int) -> Sequence[Tensor]:
        """Views the start of a byte buffer as the rows of that many slots, for `read_rows` and `write_rows`."""
        sizes = [run.kv_heads * slots * self.plan.row_bytes for run in self.runs]
        parts = zip(self.runs, buffer[: sum(sizes)].split(sizes), strict=True)
        return [part.view(self.plan.shape.dtype).view(run.rows_shape(slots)) for run, part in parts]

    def read_rows(self, slots: Tensor, views: Sequence[Tensor]) -> None:
        for run, rows in zip(self.runs, views, strict=True):
            self._ops.copy_out(run, slots, rows)

    def write_rows(self, blocks: Tensor, views: Sequence[Tensor]) -> None:
        """Fills whole blocks."""
        for run, rows in zip(self.runs, views, strict=True):
            self._ops.copy_in(run, blocks, rows)
