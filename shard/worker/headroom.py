"""Commits the host memory that the next requests will write, while the worker has nothing else to do.

The cache, the states and the mirror take memory only as they fill. But in a virtual machine, the first write to a page
can cost a third as much as computing what goes in it. Under load, a GPU's mirror has a `Committer` too.

A CPU rank commits its mirror as huge pages, which shortens a later restore. Pages that steps reached first are small.
Moving those takes new memory again, so a busy rank gives that only a small share of its time.
"""

import contextlib
import time
from array import array
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.cache_mirror import CacheMirror

_MOST_BLOCKS, _MOST_BYTES = 256, 128 << 20
"""How far ahead of use memory is committed, in the cache and again in the mirror. Blocks count for each cache group."""
_MOST_CPU_BYTES = 512 << 20
"""A CPU shard goes further, because it has no `Committer`, and its steps pay for whatever is missing."""
_TIMES_WITH_STORE = 3
"""Fetches from the KV store fill memory far faster than prefills, as when the streams of a lost replica arrive."""
_MOST_STATES = 16
"""States are committed this far ahead, within `_MOST_BYTES` of their own."""
_BLOCKS_AT_ONCE = 16
_BUSY_SHARE = 0.01
"""The share of a busy rank's time that goes on moving the mirror onto huge pages."""


class _Frontier:
    """How much of one pool has been used, and how much committed."""

    def __init__(self, size: int, ahead: int) -> None:
        self._size, self._ahead = size, ahead
        self._used = self._ready = 0

    @property
    def missing(self) -> range:
        return range(max(self._ready, self._used), min(self._used + self._ahead, self._size))

    def use(self, count: int) -> None:
        self._used = max(self._used, count)

    def take(self, most: int) -> range:
        """The next ones to commit."""
        if taken := self.missing[:most]:
            self._ready = taken.stop
        return taken


class Headroom:
    """Lasts one epoch. It relies on the scheduler handing out never-used blocks, states and pages in order."""

    def __init__(
        self,
        epoch: pb.Epoch,
        join: pb.Join,
        cache: CacheStore,
        mirror: CacheMirror | None,
        states: StateStore | None = None,
    ) -> None:
        self.epoch = epoch
        self._tensors, self._mirror = [tensor for tensor in cache.tensors if tensor.is_cpu], mirror
        times = _TIMES_WITH_STORE if join.HasField("store") else 1
        most_bytes = _MOST_CPU_BYTES if self._tensors else times * _MOST_BYTES
        ahead = max(min(times * _MOST_BLOCKS * cache.plan.groups, most_bytes // cache.plan.block_bytes), 1)
        self._blocks = _Frontier(join.num_blocks if self._tensors else 0, ahead)
        self._pages = _Frontier(join.mirror_pages if mirror else 0, ahead)
        tensors = states.tensors if states else []
        ahead = max(min(_MOST_STATES, _MOST_BYTES // (sum(tensor[0].nbytes for tensor in tensors) or 1)), 1)
        self._state_tensors = [tensor for tensor in tensors if tensor.is_cpu]
        self._states = _Frontier(join.num_states if self._state_tensors else 0, ahead)
        self._state_pages = _Frontier(join.mirror_state_pages if states and self._pages.missing else 0, ahead)
        self._pieces: Iterator[None] | None = None
        self._collapses, self._collapsed_pages = bool(self._tensors and join.mirror_pages), 0
        self._collapsing: Iterator[bool] | None = None
        """The huge pages that are left of those before `_collapsed_pages`."""
        self._collapse_at = 0.0
        if mirror and join.mirror_pages:
            mirror.commit_under_load(join.mirror_pages, join.mirror_state_pages)

    @property
    def is_short(self) -> bool:
        return bool(self._pieces or self._lacks_any() or self._has_small_pages(self._used_pages))

    @property
    def _used_pages(self) -> int:
        return self._mirror.used_pages if self._mirror else 0

    def on_step(self, slots: Sequence[int]) -> None:
        self._blocks.use(max(slots, default=-1) // BLOCK_SIZE + 1)
        if self._has_small_pages(self._used_pages) and (started := time.monotonic()) >= self._collapse_at:
            self._collapse_one(self._used_pages)
            self._collapse_at = started + (time.monotonic() - started) / _BUSY_SHARE

    def on_states(self, step: pb.StepRequest) -> None:
        self._states.use(max(array("i", step.state_stores)[1::2], default=-1) + 1)
        self._state_pages.use(max(array("i", step.state_saves)[1::2], default=-1) + 1)

    def commit(self, is_wanted: Callable[[], bool]) -> None:
        """Returns within a few milliseconds once the worker is wanted. No contents change."""
        self._pieces = self._pieces or self._commit_pieces()
        for _ in self._pieces:
            if is_wanted():
                return
        self._pieces = None

    def _lacks_any(self) -> bool:
        self._pages.use(self._used_pages)
        return any(pool.missing for pool in (self._blocks, self._pages, self._states, self._state_pages))

    def _has_small_pages(self, stop: int) -> bool:
        return self._collapses and (self._collapsing is not None or self._collapsed_pages < stop)

    def _collapse_one(self, stop: int) -> None:
        """Moves at most one huge page of the mirror's pages before `stop`."""
        assert self._mirror
        if self._collapsing is None:
            self._collapsing = self._mirror.copier.collapse(range(self._collapsed_pages, stop))
            self._collapsed_pages = stop
        if (is_done := next(self._collapsing, None)) is None:
            self._collapsing = None
        elif not is_done:
            self._collapses = False

    def _commit_pieces(self) -> Iterator[None]:
        while self._lacks_any():
            yield from _touch(self._tensors, self._blocks.take(_BLOCKS_AT_ONCE))
            yield from _touch(self._state_tensors, self._states.take(1))
            if self._mirror:
                pages, state_pages = self._pages.take(_BLOCKS_AT_ONCE), self._state_pages.take(1)
                # First, so that no small page is committed only to be replaced.
                while pages and self._has_small_pages(pages.stop):
                    self._collapse_one(pages.stop)
                    yield
                # A step that cannot be mirrored says so itself.
                with contextlib.suppress(OSError):
                    if pages:
                        yield from self._mirror.commit(pages)
                    yield from self._mirror.commit_states(state_pages)
        while self._has_small_pages(self._used_pages):
            self._collapse_one(self._used_pages)
            yield


def _touch(tensors: Sequence[Tensor], rows: range) -> Iterator[None]:
    for tensor in tensors if rows else ():
        (part := tensor[rows.start : rows.stop]).copy_(part.clone())
        yield
