"""The mirror's layout, and who may still write to it.

A *row* is one slot of the cache under one KV head (`shard/cache/rows.py`). There are two layouts, and neither depends
on the back end or on how heads are split among ranks:

- By head, for keys and values of one shape. Each head has a region of its own, which is its rows in order of place.
- By page, for latents and for layers of several shapes. Pages are dealt out to the files in turn, and a page is its
  rows as [heads, offsets]. All shapes use the same bytes, so a page that changes its shape takes no more memory.

A checksum follows each row, and one system call writes both (`row_buffer.py`).

Rows are read and written by system calls: with a mapping, a lack of memory would be a SIGBUS, and a killed worker would
take its page tables apart before anyone heard of its death.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from phalanx.host.huge_pages import HUGE_PAGE, AlignedMapping
from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.spec import CHECKSUM_BYTES, CachePlan
from phalanx.shard.mirror.mirror import ALONE, Turn
from phalanx.shard.mirror.row_buffer import RowBuffer

MOST_RECORDS = 512
"""A system call takes 1,024 buffers, and a row or a head with its checksum is two."""

_REGION_BYTES = 1 << 44
_FLOCK = struct.Struct("hhqqi4x")
_COMMIT_BYTES = 1 << 20
"""Committing this takes about a millisecond, which is as long as a step or an abort may have to wait."""
_LIBC = ctypes.CDLL(None)
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.munmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t


class Transfer(NamedTuple):
    """Buffers that are consecutive in a file, and their size in all."""

    fd: int
    parts: Sequence[memoryview]
    offset: int
    size: int


class MirrorFiles:
    """One rank's use of the mirror in one epoch."""

    def __init__(self, memory: MirrorMemory, plan: CachePlan, epoch: int, turn: Turn = ALONE) -> None:
        self._fds = [file.fileno() for file in memory.files]
        self._shapes, self._page_bytes, self._turn = plan.shapes, plan.page_bytes, turn
        self._is_by_page = plan.has_vectors or len(plan.shapes) > 1
        heads = plan.shapes[0].held_heads
        self._regions = [(self._fds[head % FILES], head // FILES * _REGION_BYTES) for head in heads]
        # A lock on the byte with the epoch's number. The kernel drops it when the files are closed or the worker dies.
        self._locks = memory.files[0]
        fcntl.lockf(self._locks, fcntl.LOCK_SH, 1, epoch)
        self._stragglers = self._locked(1, epoch)

    def stragglers(self) -> list[int]:
        """The earlier epochs in which a worker joined and has neither left nor died."""
        if self._stragglers:
            self._stragglers = [epoch for epoch in self._stragglers if self._locked(epoch, epoch + 1)]
        return self._stragglers

    def transfers(self, rows: RowBuffer, places: Sequence[int]) -> list[Transfer]:
        """For rows [heads, len(places)], apart from those at place -1. Consecutive rows go in one transfer."""
        size, count, parts = rows.row_bytes + CHECKSUM_BYTES, len(places), rows.parts
        if len(parts) < 2 * count * len(rows.heads):
            rows.reach(count)
        most = BLOCK_SIZE if self._is_by_page else MOST_RECORDS
        runs, start = [], 0
        for stop in range(1, count + 1):
            if stop == count or places[stop] != places[stop - 1] + 1 or not places[stop] % most:
                if places[start] >= 0:
                    runs.append((start, stop))
                start = stop
        transfers = []
        for index, head in enumerate(rows.heads):
            for start, stop in runs:
                if self._is_by_page:
                    page, offset = divmod(places[start], BLOCK_SIZE)
                    (fd, first), row = self._locate(page), head * BLOCK_SIZE + offset
                else:
                    (fd, first), row = self._regions[index], places[start]
                some = parts[2 * (index * count + start) : 2 * (index * count + stop)]
                # Transfer's own constructor would take as long as the rest of this loop.
                transfers.append(tuple.__new__(Transfer, (fd, some, first + row * size, (stop - start) * size)))
        return transfers

    def commit(self, pages: range) -> Iterator[None]:
        """Takes the memory for this rank's part of these pages, a piece at a time."""
        if self._is_by_page:
            for page in filter(self._turn.has, pages):
                yield from commit(*self._locate(page), self._page_bytes)
            return
        size = BLOCK_SIZE * (self._shapes[0].row_bytes + CHECKSUM_BYTES)
        for fd, region in self._regions:
            yield from commit(fd, region + pages.start * size, len(pages) * size)

    def collapse(self, pages: range) -> Iterator[bool]:
        """Moves onto huge pages the bytes that these pages complete, if all pages up to them are or will be in use.

        So the mirror takes no more memory, and a restore reads it three times as fast. Each item moves one huge page,
        and is False if the machine has none to give.
        """
        if self._is_by_page:
            own = [index for index in range(FILES) if self._turn.has(index)]
            ends = [[len(range(index, end, FILES)) for end in (pages.start, pages.stop)] for index in own]
            size, spans = self._page_bytes, [(self._fds[i], 0, *both) for i, both in zip(own, ends, strict=True)]
        else:
            size = BLOCK_SIZE * (self._shapes[0].row_bytes + CHECKSUM_BYTES)
            spans = [(fd, region, pages.start, pages.stop) for fd, region in self._regions]
        return (
            _collapse(fd, region + index * HUGE_PAGE)
            for fd, region, start, stop in spans
            for index in range(start * size // HUGE_PAGE, stop * size // HUGE_PAGE)
        )

    def _locate(self, page: int) -> tuple[int, int]:
        return self._fds[page % FILES], page // FILES * self._page_bytes

    def _locked(self, start: int, stop: int) -> list[int]:
        if start >= stop:
            return []
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, epoch, _, _ = _FLOCK.unpack(fcntl.fcntl(self._locks, fcntl.F_GETLK, question))
        return [] if kind == fcntl.F_UNLCK else [*self._locked(start, epoch), epoch, *self._locked(epoch + 1, stop)]


def commit(fd: int, offset: int, size: int) -> Iterator[None]:
    """Takes the memory for these bytes, a piece at a time. The mapping is never touched, so it cannot fault.

    Python's `mmap` would close a duplicate of the descriptor, and closing any drops the process's lock on its epoch.
    """
    stop = offset + size
    for start in range(offset - offset % mmap.ALLOCATIONGRANULARITY, stop if size else 0, _COMMIT_BYTES):
        length = min(stop - start, _COMMIT_BYTES)
        # This only lengthens the file. Allocating the whole piece this way would keep the file's writers waiting.
        os.posix_fallocate(fd, start + length - 1, 1)
        if (address := _LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, fd, start)) != -1:
            _LIBC.munmap(address, length)
        yield


def _collapse(fd: int, offset: int) -> bool:
    """One huge page. The mapping is never touched, so it cannot fault."""
    try:
        # The page's last slots may be unwritten, and so lie past the file's end.
        os.posix_fallocate(fd, offset + HUGE_PAGE - 1, 1)
        with (mapping := AlignedMapping(HUGE_PAGE)).reservation:
            mapping.map(fd, mmap.PROT_READ, offset)
            # Another rank may be using these bytes at this moment. That one page then stays small.
            return mapping.collapse(0, HUGE_PAGE) in (0, errno.EAGAIN)
    except OSError:
        return False


def write(transfers: Iterable[Transfer]) -> None:
    for fd, parts, offset, size in transfers:
        if os.pwritev(fd, parts, offset) < size:
            raise OSError("there is no room for all of it")


def read(transfers: Iterable[Transfer]) -> None:
    """What lies past a file's end reads as zeros, which fail their checksums. Slots past a context may lie there."""
    for fd, parts, offset, size in transfers:
        if (count := os.preadv(fd, parts, offset)) < size:
            for part in parts:
                if count < part.nbytes:
                    part.cast("B")[max(count, 0) :] = bytes(part.nbytes - max(count, 0))
                count -= part.nbytes
