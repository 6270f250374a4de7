"""Huge pages for shared memory. Most machines give it none unless it is *collapsed*, which Linux 6.1 added."""

import ctypes
import mmap
import os

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class AlignedMapping:
    """Addresses for a file. The kernel maps a huge page as one only at a multiple of its size.

    Python's `mmap` cannot choose the address. It would also close a duplicate of the descriptor, which drops the
    process's locks on the file.
    """

    def __init__(self, size: int) -> None:
        self.reservation = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        """Unmapping it unmaps the file too."""
        first = ctypes.addressof(ctypes.c_char.from_buffer(self.reservation))
        self.start = -first % HUGE_PAGE
        """Where the file's bytes lie in the reservation."""
        self._address, self._size = first + self.start, size

    def map(self, fd: int, protection: int, offset: int = 0) -> None:
        if _libc.mmap(self._address, self._size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, offset) == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def collapse(self, start: int, stop: int) -> int:
        """Each huge page must have a small one already. Returns 0, or the errno of a failure, which changes no byte."""
        return ctypes.get_errno() if _libc.madvise(self._address + start, stop - start, _MADV_COLLAPSE) else 0
