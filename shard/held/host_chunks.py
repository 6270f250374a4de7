"""Chunks in host memory: sealed memfds, on huge pages where the kernel has any."""

import contextlib
import fcntl
import mmap
import os
import weakref

import numpy as np
import torch
import xxhash

from phalanx.host.huge_pages import HUGE_PAGE, AlignedMapping
from phalanx.kernels.cpu.memory import round_up
from phalanx.shard.held.chunks import CannotHoldError, Chunk, ChunkSource

MEMFD_NAME = "phalanx-weights"
WRITE_SEAL = 0x10
"""F_SEAL_FUTURE_WRITE. Before Linux 6.7, F_SEAL_WRITE forbids read-only shared mappings too."""

_LEAST_BYTES = 1 << 30


class HostChunks(ChunkSource):
    piece_bytes = 16 << 20

    def allocate(self, least: int, filled: int) -> Chunk:
        # Only the pages that are written take memory, so a chunk can be far larger than what goes into it.
        size = round_up(max(least, filled, _LEAST_BYTES), HUGE_PAGE)
        try:
            fd = os.memfd_create(MEMFD_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            try:
                os.ftruncate(fd, size)
                return HostChunk(fd, size, is_new=True)
            except OSError:
                os.close(fd)
                raise
        except OSError as error:
            raise CannotHoldError(f"cannot make {size:,} bytes of shared memory: {error.strerror}") from None

    def map(self, fd: int, size: int) -> Chunk:
        try:
            return HostChunk(fd, size, is_new=False)
        except OSError as error:
            raise CannotHoldError(f"cannot map {size:,} bytes of shared memory: {error.strerror}") from None


class HostChunk(Chunk):
    def __init__(self, fd: int, size: int, is_new: bool) -> None:
        """A new chunk owns `fd` until it is sealed."""
        self._mapping = mapping = AlignedMapping(size)
        self._bytes = np.frombuffer(mapping.reservation, np.uint8, size, mapping.start)
        self._fd, self._populated = fd, 0
        mapping.map(fd, mmap.PROT_READ | (mmap.PROT_WRITE if is_new else 0))
        self.data = torch.from_numpy(self._bytes)
        self._closer = weakref.finalize(self, os.close, fd) if is_new else None

    def populate(self, stop: int) -> None:
        start, stop = self._populated, round_up(stop, HUGE_PAGE)
        if stop > start:
            self._bytes[start:stop:HUGE_PAGE] = 0
            # A failure, as before Linux 6.1, leaves small pages.
            self._mapping.collapse(start, stop)
            self._populated = stop

    def seal(self, used: int) -> int:
        assert self._closer
        os.ftruncate(self._fd, round_up(used, HUGE_PAGE))
        # Some sandboxes lack these seals. Every mapping is read-only there too.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | WRITE_SEAL)
        self._mapping.map(self._fd, mmap.PROT_READ)
        self._closer.detach()
        return self._fd

    def checksum(self, start: int, stop: int) -> int:
        # Only `update` releases the GIL in every version of xxhash.
        (digest := xxhash.xxh3_64()).update(self._bytes[start:stop].data)
        return digest.intdigest()
