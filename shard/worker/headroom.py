"""Commits the host memory that the next requests will write, while the worker has nothing else to do.

The cache and the mirror take memory only as they fill. But in a virtual machine, the first write to a page can cost a
third as much as computing what goes in it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.cache_mirror import CacheMirror

_MOST_BLOCKS, _MOST_BYTES = 256, 128 << 20
"""How far ahead of use memory is committed, in the cache and again in the mirror. Blocks count for each cache group."""
_BLOCKS_AT_ONCE = 16


class Headroom:
    """Lasts one epoch. It relies on the scheduler handing out never-used blocks and pages in order."""

    def __init__(self, epoch: pb.Epoch, join: pb.Join, cache: CacheStore, mirror: CacheMirror | None) -> None:
        self.epoch = epoch
        self._tensors, self._mirror = [tensor for tensor in cache.tensors if tensor.is_cpu], mirror
        self._ahead = max(min(_MOST_BLOCKS * cache.plan.groups, _MOST_BYTES // cache.plan.block_bytes), 1)
        self._num_blocks, self._num_pages = join.num_blocks if self._tensors else 0, join.mirror_pages
        self._used_blocks = self._ready_blocks = self._ready_pages = 0
        self._pieces: Iterator[None] | None = None

    @property
    def is_short(self) -> bool:
        return bool(self._pieces or self._blocks() or self._pages())

    def on_step(self, slots: Sequence[int]) -> None:
        self._used_blocks = max(self._used_blocks, max(slots, default=-1) // BLOCK_SIZE + 1)

    def commit(self, is_wanted: Callable[[], bool]) -> None:
        """Returns within a few milliseconds once the worker is wanted. No contents change."""
        self._pieces = self._pieces or self._commit_pieces()
        for _ in self._pieces:
            if is_wanted():
                return
        self._pieces = None

    def _blocks(self) -> range:
        return range(max(self._ready_blocks, self._used_blocks), min(self._used_blocks + self._ahead, self._num_blocks))

    def _pages(self) -> range:
        used = self._mirror.used_pages if self._mirror else 0
        return range(max(self._ready_pages, used), min(used + self._ahead, self._num_pages))

    def _commit_pieces(self) -> Iterator[None]:
        while self._blocks() or self._pages():
            if blocks := self._blocks()[:_BLOCKS_AT_ONCE]:
                self._ready_blocks = blocks.stop
                for tensor in self._tensors:
                    (part := tensor[blocks.start : blocks.stop]).copy_(part.clone())
                    yield
            if self._mirror and (pages := self._pages()[:_BLOCKS_AT_ONCE]):
                self._ready_pages = pages.stop
                # A step that cannot be mirrored says so itself.
                with contextlib.suppress(OSError):
                    yield from self._mirror.commit(pages)
