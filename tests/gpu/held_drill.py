"""One worker's life with a chunk. It talks to a holder, which never loads CUDA, over the socket in its arguments."""

import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from phalanx.kernels.cuda.checksum import checksum_on_host
from phalanx.shard.held.gpu_chunks import GpuChunks
from phalanx.shard.worker import memory

REHEARSAL = bool(os.environ.get("PHALANX_TEST_REHEARSAL"))
DEVICE, SIZE = torch.device("cuda", 0), (2 if REHEARSAL else 64) << 20
PATTERN = random.Random(0).randbytes(SIZE)
WEIGHTS = torch.frombuffer(bytearray(PATTERN), dtype=torch.uint8)


def create(holder):
    chunk = GpuChunks(DEVICE).allocate(SIZE, 0)
    chunk.data[:SIZE] = WEIGHTS
    for place in 0, SIZE // 2 + 13, SIZE - 1:
        for is_flipped in True, False:
            chunk.data[place] ^= 1 << place % 8
            torch.cuda.synchronize(DEVICE)
            assert (chunk.checksum(0, SIZE) != checksum_on_host(PATTERN)) == is_flipped
    socket.send_fds(holder, [b"."], [chunk.seal(SIZE)])
    os.kill(os.getpid(), signal.SIGKILL)


def mapped(holder):
    (fd,), started = socket.recv_fds(holder, 1, 1)[1], time.monotonic()
    chunk = GpuChunks(DEVICE).map(fd, SIZE)
    os.close(fd)
    print(f"Mapped in {time.monotonic() - started:.3f} s", flush=True)
    assert torch.equal(chunk.data.cpu(), WEIGHTS) and chunk.checksum(0, SIZE) == checksum_on_host(PATTERN)
    return chunk


def write_astray(holder):
    chunk = mapped(holder)
    print("Writing", flush=True)
    chunk.data.add_(1)
    torch.cuda.synchronize(DEVICE)


def read(holder):
    chunk = mapped(holder)
    if not REHEARSAL:
        _check_beside_other_work(chunk)
    del chunk
    memory.release(DEVICE)


def _check_beside_other_work(chunk):
    sums, expected = [], checksum_on_host(PATTERN)

    def check():
        (thread := threading.Thread(target=lambda: sums.append(chunk.checksum(0, SIZE)))).start()
        thread.join()

    torch.cuda.set_stream(stream := torch.cuda.Stream(DEVICE))
    graph, total = torch.cuda.CUDAGraph(), chunk.data[:1024].sum()
    graph.capture_begin(capture_error_mode="thread_local")
    replayed = chunk.data[:1024].sum()
    check()
    graph.capture_end()
    graph.replay()
    assert torch.equal(replayed, total)
    # Several seconds, in place of a collective that waits for a dead peer.
    torch.cuda._sleep(10**10)
    check()
    assert sums == [expected] * 2 and not stream.query()


if __name__ == "__main__":
    if REHEARSAL:
        from tests.shard.held.gpu.stand_in import StandInGpu

        with tempfile.TemporaryDirectory() as folder:
            StandInGpu(Path(folder), setattr)
    {"create": create, "write": write_astray, "read": read}[sys.argv[1]](socket.socket(fileno=int(sys.argv[2])))
