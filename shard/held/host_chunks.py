"""Chunks in host memory: sealed memfds, on huge pages where the kernel has any."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref

import numpy as np
import torch
import xxhash

from phalanx.kernels.cpu.memory import HUGE_PAGE, round_up
from phalanx.shard.held.chunks import CannotHoldError, Chunk, ChunkSource

MEMFD_NAME = "phalanx-weights"
WRITE_SEAL = 0x10
"""F_SEAL_FUTURE_WRITE. Before Linux 6.7, F_SEAL_WRITE forbids read-only shared mappings too."""

_LEAST_BYTES = 1 << 30
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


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
        # The kernel maps a huge page as one only at an aligned address. Unmapping the reservation unmaps the file too.
        reservation = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        whole = np.frombuffer(reservation, np.uint8)
        self._bytes = whole[-whole.ctypes.data % HUGE_PAGE :][:size]
        self._fd, self._populated = fd, 0
        self._map(mmap.PROT_READ | (mmap.PROT_WRITE if is_new else 0))
        self.data = torch.from_numpy(self._bytes)
        self._closer = weakref.finalize(self, os.close, fd) if is_new else None

    def populate(self, stop: int) -> None:
        """Most machines give shared memory no huge pages unless it is collapsed, which needs one small page of each."""
        start, stop = self._populated, round_up(stop, HUGE_PAGE)
        if stop > start:
            self._bytes[start:stop:HUGE_PAGE] = 0
            # A failure, as before Linux 6.1, leaves small pages.
            _libc.madvise(self._bytes.ctypes.data + start, stop - start, _MADV_COLLAPSE)
            self._populated = stop

    def seal(self, used: int) -> int:
        assert self._closer
        os.ftruncate(self._fd, round_up(used, HUGE_PAGE))
        # Some sandboxes lack these seals. Every mapping is read-only there too.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | WRITE_SEAL)
        self._map(mmap.PROT_READ)
        self._closer.detach()
        return self._fd

    def checksum(self, start: int, stop: int) -> int:
        # Only `update` releases the GIL in every version of xxhash.
        (digest := xxhash.xxh3_64()).update(self._bytes[start:stop].data)
        return digest.intdigest()

    def _map(self, protection: int) -> None:
        address, size = self._bytes.ctypes.data, len(self._bytes)
        if _libc.mmap(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, self._fd, 0) == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
