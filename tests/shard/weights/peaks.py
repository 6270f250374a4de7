"""Prints how far each load raises a worker's resident memory, mapped pages included. Each has a new process."""

import json
import os
import socket
import sys
from pathlib import Path

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker.slices import SliceLoader


def resident(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def load(folder, quantization, size):
    wanted = pb.Slice(model=folder, folder=folder, config_json=Path(folder, "config.json").read_text(), size=size)
    wanted.MergeFrom(pb.Slice(dtype="float16", threads=1, max_model_len=64, quantization=quantization, vocab_size=64))
    wanted.max_num_seqs = wanted.max_num_batched_tokens = 8
    wire, _ = socket.socketpair()
    return SliceLoader(Reporter(wire), pb.Machine()).load(pb.Epoch(), pb.Load(slice=wanted, held_key=b"no holder"))


if __name__ == "__main__":
    for small, folder, quantization, size in json.loads(sys.argv[1]):
        if not os.fork():
            # The runtime is what a process holds after loading next to nothing in the same way.
            load(small, quantization, size)
            runtime = resident("VmRSS")
            load(folder, quantization, size)
            print(resident("VmHWM") - runtime, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
