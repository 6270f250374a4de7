"""What digesting a checkpoint adds to the time that a group's ranks take to load their slices.

    python -m benchmarks.digest FOLDER [--shards 1 2] [--threads 1]

It compares the medians of loads with digests and without, on the CPU kernels and from the page cache. As in a server, a
start includes the self-check and a recovery does not. A cold disk would make the share smaller.
"""

import argparse
import json
import os
import secrets
import socket
import statistics
import time
from pathlib import Path
from unittest import mock

from phalanx.host import pins
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.weights import checkpoint
from phalanx.shard.weights.source import Source
from phalanx.shard.worker.slices import SliceLoader


def load_at_once(loads: list[pb.Load], digests: bool) -> tuple[float, float]:
    """The slowest rank's seconds, and the CPU seconds of all. Each has a process of its own."""
    reader, writer = os.pipe()
    for load in loads:
        if not os.fork():
            if not digests:
                mock.patch.object(checkpoint, "Digests", lambda *_: _NoDigests()).start()
                mock.patch.object(Source, "_weights_id", lambda *_, same=load.identity.weights_id: same).start()
            wire, _service = socket.socketpair()
            loader = SliceLoader(Reporter(wire), pb.Machine())
            wall, cpu = time.monotonic(), time.process_time()
            loader.load(pb.Epoch(), load)
            os.write(writer, json.dumps([time.monotonic() - wall, time.process_time() - cpu]).encode() + b"\n")
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as lines:
        times = list(map(json.loads, lines))
    if any(os.wait()[1] for _ in loads):
        raise SystemExit("A load failed.")
    return max(wall for wall, _ in times), sum(cpu for _, cpu in times)


class _NoDigests:
    def cover(self, *_: object) -> bytes:
        return b""

    finish = close = cover_all = cover


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=9)
    flags = parser.parse_args()
    wanted = pb.Slice(model=flags.folder, folder=flags.folder, dtype="bfloat16", threads=flags.threads, gathers=True)
    wanted.config_json = Path(flags.folder, "config.json").read_text()
    wanted.max_model_len = wanted.vocab_size = wanted.max_num_seqs = wanted.max_num_batched_tokens = 64

    def plan(size: int, is_recovery: bool) -> list[pb.Load]:
        identity = pb.Identity(pin_key=secrets.token_bytes(16))
        source = Source(wanted, identity)
        if is_recovery:
            identity.weights_id = source.load(lambda _: None).weights_id
        else:
            pins.offer(identity.pin_key, pins.Pin.open(source._find()))
        loads = [
            pb.Load(slice=wanted, identity=identity, local_ranks=size, self_check=not is_recovery) for _ in range(size)
        ]
        for rank, load in enumerate(loads):
            load.slice.rank, load.slice.size = rank, size
        return loads[-1:] if is_recovery else loads

    for size in flags.shards:
        for name, is_recovery in (("start", False), ("recovery", True)):
            pairs = [[load_at_once(plan(size, is_recovery), on) for on in (False, True)] for _ in range(flags.repeats)]
            for index, unit in enumerate(("seconds", "CPU seconds")):
                without, with_them = (statistics.median(pair[on][index] for pair in pairs) for on in (0, 1))
                print(
                    f"{size} shards, {name}: {without:.3f} -> {with_them:.3f} {unit} ({with_them / without - 1:+.0%})"
                )


if __name__ == "__main__":
    main()
