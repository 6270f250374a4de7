"""Finds held weights in host memory. They have no file name, so only the processes that have them can tell."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

WEIGHTS, MANIFEST = "phalanx-weights", "phalanx-manifest"


@dataclass
class HeldFile:
    name: str
    bytes: int = 0
    """0 if processes only map the file, since a mapping does not tell how much of it takes memory."""
    pids: set[int] = field(default_factory=set)


def _memfd_name(target: str) -> str:
    return target.removeprefix("/memfd:").removesuffix(" (deleted)")


def open_files(pid: int) -> Iterator[tuple[Path, str]]:
    """Each of the process's descriptors in /proc, with the name of its file."""
    for path in sorted(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            yield path, _memfd_name(os.readlink(path))


def held_files(pids: Iterable[int]) -> dict[int, HeldFile]:
    """The chunks and manifests that these processes have open or mapped, by inode."""
    found: dict[int, HeldFile] = {}
    for pid in pids:
        # The process may end meanwhile, or be another user's.
        with contextlib.suppress(OSError):
            for path, name in open_files(pid):
                if name in (WEIGHTS, MANIFEST):
                    with contextlib.suppress(OSError):
                        file = found.setdefault((stat := path.stat()).st_ino, HeldFile(name))
                        file.bytes = 512 * stat.st_blocks
                        file.pids.add(pid)
            for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
                if "/memfd:" in line and (name := _memfd_name(line.split(maxsplit=5)[5])) in (WEIGHTS, MANIFEST):
                    found.setdefault(int(line.split()[4]), HeldFile(name)).pids.add(pid)
    return found


def shared_mib() -> int:
    """The whole machine's shared memory. It also counts a file that only a socket's queue keeps alive."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return sum(int(line.split()[1]) >> 10 for line in lines if line.startswith("Shmem:"))
