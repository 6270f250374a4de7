"""The mirror's layout, and who may still write to it.

A *row* is one slot of the cache under one KV head. `CacheStore` decides what a row holds. Each head of the model has a
region of its own, which is its rows in order of place. That layout depends neither on the back end nor on how
heads are split among ranks. Rows are read and written by system calls: with a mapping, a lack of memory would be a
SIGBUS, and a killed worker would take its page tables apart before anyone heard of its death.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from phalanx.host.mirror_memory import FILES, MirrorMemory

Transfer = tuple[int, memoryview, int]
"""A descriptor, rows, and an offset."""

_REGION_BYTES = 1 << 44
_FLOCK = struct.Struct("hhqqi4x")


class MirrorFiles:
    """One rank's use of the mirror in one epoch."""

    def __init__(self, memory: MirrorMemory, heads: range, row_bytes: int, epoch: int) -> None:
        self._regions = [(memory.files[head % FILES].fileno(), head // FILES * _REGION_BYTES) for head in heads]
        self._row_bytes = row_bytes
        # A lock on the byte with the epoch's number. The kernel drops it when the files are closed or the worker dies.
        self._locks = memory.files[0]
        fcntl.lockf(self._locks, fcntl.LOCK_SH, 1, epoch)
        self._stragglers = self._locked(1, epoch)

    def stragglers(self) -> list[int]:
        """The earlier epochs in which a worker joined and has neither left nor died."""
        if self._stragglers:
            self._stragglers = [epoch for epoch in self._stragglers if self._locked(epoch, epoch + 1)]
        return self._stragglers

    def transfers(self, rows: memoryview, places: Sequence[int]) -> list[Transfer]:
        """For rows [heads, len(places)], with consecutive places in one transfer."""
        size, count = self._row_bytes, len(places)
        edges = [0, *(index for index in range(1, count) if places[index] != places[index - 1] + 1), count]
        return [
            (fd, rows[(head * count + start) * size : (head * count + stop) * size], region + places[start] * size)
            for head, (fd, region) in enumerate(self._regions)
            for start, stop in pairwise(edges)
        ]

    def commit(self, places: range) -> Iterator[None]:
        """Takes the memory for these rows, a head at a time."""
        for fd, region in self._regions:
            commit(fd, region + places.start * self._row_bytes, len(places) * self._row_bytes)
            yield

    def _locked(self, start: int, stop: int) -> list[int]:
        if start >= stop:
            return []
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, epoch, _, _ = _FLOCK.unpack(fcntl.fcntl(self._locks, fcntl.F_GETLK, question))
        return [] if kind == fcntl.F_UNLCK else [*self._locked(start, epoch), epoch, *self._locked(epoch + 1, stop)]


def commit(fd: int, offset: int, size: int) -> None:
    """Takes the memory for these bytes. The mapping is never touched, so it cannot fault."""
    start, stop = offset - offset % mmap.ALLOCATIONGRANULARITY, offset + size
    os.posix_fallocate(fd, start, stop - start)
    mmap.mmap(fd, stop - start, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start).close()


def write(transfers: Iterable[Transfer]) -> None:
    for fd, rows, offset in transfers:
        if os.pwrite(fd, rows, offset) < len(rows):
            raise OSError("there is no room for all of it")


def read(transfers: Iterable[Transfer]) -> None:
    """A file may end within the last page. What follows is slots past a context, which may hold anything."""
    for fd, rows, offset in transfers:
        os.preadv(fd, [rows], offset)
