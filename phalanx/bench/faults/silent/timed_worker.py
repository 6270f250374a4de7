"""A worker that adds up the time of each check for silent faults, in a file that the benchmark reads."""

import mmap
import os
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import worker

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank

FOLDER_VARIABLE = "_PHALANX_CHECK_TIMES"
CHECKS = "canary", "weights", "cache", "checksums"


def read_times(folder: Path, pid: int) -> dict[str, float]:
    """The seconds that this worker has spent on each check."""
    return dict(zip(CHECKS, array("d", (folder / str(pid)).read_bytes()), strict=True))


def _new_rank(reporter: Reporter) -> "Rank":
    from phalanx.shard.held import scrubber
    from phalanx.shard.mirror.cache_mirror import CacheMirror
    from phalanx.shard.mirror.row_buffer import RowBuffer
    from phalanx.shard.runner.canary import Canary
    from phalanx.shard.worker.cache_scan import CacheScan
    from phalanx.shard.worker.rank import Rank

    with Path(os.environ[FOLDER_VARIABLE], str(os.getpid())).open("w+b") as file:
        file.truncate(8 * len(CHECKS))
        totals = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def add_up(check: str, owner: object, name: str, clock: Callable[[], float] = time.thread_time) -> None:
        function, index = getattr(owner, name), CHECKS.index(check)

        def timed(*arguments: Any) -> Any:
            started = clock()
            result = function(*arguments)
            totals[index] += clock() - started
            return result

        setattr(owner, name, timed)

    # A canary has all of the rank's threads. Each other check runs on one.
    add_up("canary", Canary, "__init__", time.monotonic)
    add_up("canary", Canary, "launch", time.monotonic)
    add_up("weights", scrubber, "_differs")
    add_up("cache", CacheScan, "on_step")
    add_up("cache", CacheMirror, "_on_written")
    add_up("cache", CacheMirror, "settle")
    add_up("checksums", RowBuffer, "seal")
    return Rank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
