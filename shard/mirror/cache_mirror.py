"""Puts a real cache, its copier and the mirror's files together."""

from collections.abc import Callable, Iterator, Sequence

from phalanx.host.mirror_memory import MirrorMemory
from phalanx.kernels.ops import KVLayers, Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.mirror import Mirror
from phalanx.shard.models.architecture import Architecture


class CacheMirror(Mirror):
    def __init__(self, ops: Ops, model: Architecture, heads: range, max_step_tokens: int) -> None:
        """`heads` are the KV heads that this rank holds."""
        super().__init__()
        self._heads = heads
        self._row_bytes = model.layers * 2 * model.head_size * ops.dtype.itemsize
        self.page_bytes = self._row_bytes * model.kv_heads * BLOCK_SIZE
        token_bytes = self._row_bytes * len(heads)
        on_host = ops.device.type == "cpu"
        self.copier = HostCopier(ops, token_bytes) if on_host else DeviceCopier(ops, token_bytes, max_step_tokens)

    def open(self, memory: MirrorMemory, epoch: int, runs: Sequence[KVLayers], between: Callable[[], None]) -> None:
        self._files = MirrorFiles(memory, self._heads, self._row_bytes, epoch)
        self.copier.open(self._files, runs, between)
        self.use(self.copier)

    def commit(self, pages: range) -> Iterator[None]:
        """Takes the memory of this rank's part of them, a piece at a time. Only while it is open."""
        return self._files.commit(range(pages.start * BLOCK_SIZE, pages.stop * BLOCK_SIZE))

    def close(self) -> None:
        self.copier.close()
        self.use(None)
