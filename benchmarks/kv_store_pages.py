"""How fast a rank moves pages between the mirror and the KV store.

    python -m benchmarks.kv_store_pages

It starts valkey-server on loopback, and moves 8,000 tokens in SmolLM2-135M's layout.
"""

import contextlib
import io
import os
import queue
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from phalanx.bench.fleet.valkey import Valkey
from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.kv_store.client import StoreClient
from phalanx.shard.mirror.kv_store.values import BlockValues, RankPages
from phalanx.shard.mirror.mirror import ALONE

PLAN = CachePlan.of(dict.fromkeys(range(30), CacheSpec(3, (range(3),), 64, torch.bfloat16)), 8192)
PAGES, REPEATS = range(8000 // BLOCK_SIZE), 7
ENTRIES = [pb.StoreEntry(name=page.to_bytes(32), page=page) for page in PAGES]


@contextlib.contextmanager
def new_rank(url: str, is_filled: bool) -> Iterator[Callable[[pb.StoreJob.Kind], None]]:
    """Yields a call that runs one job over all the pages."""
    memory = MirrorMemory("benchmark", [io.FileIO(os.memfd_create("benchmark"), "r+") for _ in range(FILES)])
    mirror, (shape,), answers = MirrorFiles(memory, PLAN, 1), PLAN.shapes, queue.SimpleQueue[pb.StepResponse]()
    values, heads = BlockValues(mirror, shape, 0), [os.urandom(BLOCK_SIZE * shape.row_bytes)] * shape.heads
    for page in PAGES if is_filled else ():
        values.portions(page, ())[0].put(heads)
    pages = RankPages(mirror, PLAN.shapes, ALONE, None, ())
    client = StoreClient(pb.StoreAccess(url=url, key=bytes(32)), pb.Epoch(), pages, answers.put)

    def run(kind: pb.StoreJob.Kind) -> None:
        client.take(pb.Epoch(), pb.StoreJob(kind=kind, entries=ENTRIES, timeout_s=60))
        assert all(answers.get().store_result.done)

    with contextlib.closing(memory), contextlib.closing(client):
        yield run


def main() -> None:
    times = defaultdict[str, list[tuple[float, float]]](list)

    def measure(name: str, run: Callable[[pb.StoreJob.Kind], None], kind: pb.StoreJob.Kind) -> None:
        started, cpu = time.perf_counter(), time.process_time()
        run(kind)
        times[name].append((time.perf_counter() - started, time.process_time() - cpu))

    with Valkey() as store, new_rank(store.url, is_filled=True) as writer:
        for _ in range(REPEATS):
            store.client.flushall()
            measure("Write", writer, pb.StoreJob.KIND_WRITE)
            measure("Write what the store has", writer, pb.StoreJob.KIND_WRITE)
            with new_rank(store.url, is_filled=False) as reader:
                measure("Look", reader, pb.StoreJob.KIND_LOOK)
                measure("Fetch to new pages", reader, pb.StoreJob.KIND_FETCH)
                measure("Fetch to used pages", reader, pb.StoreJob.KIND_FETCH)
    print(f"{len(PAGES) * PLAN.block_bytes / 1e6:.0f} MB, medians of {REPEATS}")
    for name, pairs in times.items():
        wall_s, cpu_s = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name:26}{wall_s * 1000:6.0f} ms, with {cpu_s * 1000:4.0f} ms of the rank's CPU")


if __name__ == "__main__":
    main()
