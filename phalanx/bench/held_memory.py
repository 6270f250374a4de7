"""Finds held weights in host memory, and tells when they are freed.

They have no file name, and a holder keeps them in a socket's queue, where no list of descriptors shows them. So they
are found in the workers that use them, and then watched: inotify reports a memfd's end, and does not keep it alive.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import psutil

WEIGHTS, MANIFEST = "phalanx-weights", "phalanx-manifest"

_LIBC = ctypes.CDLL(None)
_IN_DELETE_SELF = 0x400
_EVENT = struct.Struct("iIII")


class HeldFile(NamedTuple):
    name: str
    bytes: int


def open_files(pid: int) -> Iterator[tuple[Path, str]]:
    """Each of the process's descriptors in /proc, with the name of its file."""
    for path in sorted(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            yield path, os.readlink(path).removeprefix("/memfd:").removesuffix(" (deleted)")


def shared_mib() -> int:
    """The whole machine's shared memory."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return sum(int(line.split()[1]) >> 10 for line in lines if line.startswith("Shmem:"))


def _held_files(pids: Iterable[int]) -> Iterator[tuple[Path, int, HeldFile]]:
    """The chunks and manifests that these processes have open, each with a path to it and its inode."""
    for pid in pids:
        # The process may end meanwhile, or be another user's.
        with contextlib.suppress(OSError):
            for path, name in open_files(pid):
                if name in (WEIGHTS, MANIFEST):
                    yield path, (stat := path.stat()).st_ino, HeldFile(name, 512 * stat.st_blocks)


class HeldWatch:
    def __init__(self) -> None:
        self._files: dict[int, HeldFile] = {}
        """All that were ever seen, by inode."""
        self._watched: dict[int, int] = {}
        """The inode of each watch whose file has not been freed."""
        self._inotify: int = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        # Where the kernel does not report a memfd's end, only the files that processes have open can be counted.
        probe = os.memfd_create("probe")
        is_watched = self._watch(Path(f"/proc/self/fd/{probe}"), 0)
        os.close(probe)
        self._forget_freed()
        self._can_watch = is_watched and not self._watched
        self._watched.clear()

    def look(self, processes: Iterable[psutil.Process]) -> None:
        """Follows, from now on, the held weights that these processes have open."""
        for path, inode, file in _held_files(process.pid for process in processes):
            self._files[inode] = file
            if self._can_watch:
                self._watch(path, inode)

    def alive(self) -> list[HeldFile]:
        """Those that have not been freed, whichever process keeps them."""
        self._forget_freed()
        inodes = self._watched.values() if self._can_watch else [inode for _, inode, _ in _held_files(psutil.pids())]
        return [self._files[inode] for inode in self._files.keys() & inodes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)

    def _watch(self, path: Path, inode: int) -> bool:
        watch: int = _LIBC.inotify_add_watch(self._inotify, bytes(path), _IN_DELETE_SELF)
        if watch >= 0:
            self._watched[watch] = inode
        return watch >= 0

    def _forget_freed(self) -> None:
        with contextlib.suppress(OSError):
            while events := os.read(self._inotify, 4096):
                for watch, *_ in _EVENT.iter_unpack(events):
                    self._watched.pop(watch, None)
