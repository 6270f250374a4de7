"""How fast the mirror's files take KV cache, and how fast a GPU shard's copier writes it.

    python -m benchmarks.mirror

No GPU is used. The copier gets a stand-in for its stream, on which a download takes its time at BUS_GB_S and no CPU.
"""

import contextlib
import io
import os
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror import files
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.host_copier import CopyBuffer
from phalanx.shard.mirror.row_buffer import RowBuffer

BUS_GB_S, STEPS, STEP_SLOTS, REPEATS = 25, 4, 1024, 3
PLAN = CachePlan.of(dict.fromkeys(range(32), CacheSpec(8, (range(8),), 128, torch.bfloat16)), 8192)
"""Llama 3 8B's."""
SLOT_BYTES = PLAN.shapes[0].slot_bytes
PAGES = range(STEPS * STEP_SLOTS // BLOCK_SIZE)


@contextlib.contextmanager
def new_files() -> Iterator[MirrorFiles]:
    memory = MirrorMemory("benchmark", [io.FileIO(os.memfd_create("benchmark"), "r+") for _ in range(FILES)])
    with contextlib.closing(memory):
        yield MirrorFiles(memory, PLAN, 1)


@contextlib.contextmanager
def stand_in_stream() -> Iterator[None]:
    idle_at = 0.0

    def download(buffer: CopyBuffer, cache: CacheStore, shape: int, slots: int) -> None:
        nonlocal idle_at
        idle_at = max(idle_at, time.perf_counter()) + slots * SLOT_BYTES / BUS_GB_S / 1e9

    class Marker:
        at = 0.0

        def record(self) -> None:
            self.at = idle_at

        def query(self) -> bool:
            return time.perf_counter() >= self.at

    stand_ins = {name: lambda _: contextlib.nullcontext() for name in ("Stream", "stream", "set_device")}
    with (
        mock.patch.multiple(torch.cuda, Event=Marker, **stand_ins),
        mock.patch.object(CopyBuffer, "read", download),
        mock.patch.object(torch.Tensor, "copy_", lambda *_, **__: None),
    ):
        yield


def speed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return len(PAGES) * PLAN.page_bytes / (time.perf_counter() - start) / 1e9


def measure() -> dict[str, float]:
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16)
    rows = RowBuffer(memoryview(bytearray(b"k" * 256 * SLOT_BYTES)), PLAN.shapes[0], 0)
    speeds = {}

    def write() -> None:
        for first in range(0, STEPS * STEP_SLOTS, 256):
            rows.seal(places := range(first, first + 256))
            files.write(mirror.transfers(rows, places))

    def copy() -> None:
        copier.open(mirror, CacheStore(PLAN, ops, 1), lambda: None)
        for step in range(STEPS):
            copier.save(step + 1, [0] * STEP_SLOTS, range(step * STEP_SLOTS, (step + 1) * STEP_SLOTS))
        while copier.progress()[0] < STEPS:
            time.sleep(0.001)
        copier.close()

    with new_files() as mirror:
        speeds["one thread, first write"] = speed(write)
        speeds["one thread, rewrite"] = speed(write)
    with new_files() as mirror:
        speeds["one thread, commit"] = speed(lambda: list(mirror.commit(PAGES)))
        speeds["one thread, write after a commit"] = speed(write)
    with stand_in_stream():
        copier = DeviceCopier(ops, SLOT_BYTES, STEP_SLOTS)
        with new_files() as mirror:
            speeds["copier, new pages"] = speed(copy)
        with new_files() as mirror:
            list(mirror.commit(PAGES))
            speeds["copier, committed pages"] = speed(copy)
    return speeds


def main() -> None:
    runs = [measure() for _ in range(REPEATS)]
    for name in runs[0]:
        speeds = [run[name] for run in runs]
        print(f"{name}: {statistics.median(speeds):.1f} GB/s ({min(speeds):.1f} to {max(speeds):.1f})")


if __name__ == "__main__":
    main()
