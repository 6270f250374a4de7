"""One rank of two: it replays a collective from a graph, gets stuck in one, aborts, and starts again.

    python -m tests.gpu.nccl_drill RANK GPU FOLDER

The ranks tell each other how far they are through files in the folder.
"""

import faulthandler
import sys
import time
from pathlib import Path

import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.shard.collectives.group import GroupAbortedError
from phalanx.shard.collectives.nccl import NcclGroup
from phalanx.shard.device import devices

PATIENCE_S = 100
ABORT_LIMIT_S = 10
"""The default --abort-timeout on GPUs."""

_STUCK_S = 1
# A decode's and a prefill's, for which NCCL picks different protocols.
_SIZES = 4096, 1 << 20


class Gpu:
    def __init__(self, index):
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        # As in a shard: the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream(self.device))

    def capture(self, launch):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        result = launch()
        graph.capture_end()
        return graph, result

    def is_idle(self):
        return torch.cuda.current_stream(self.device).query()


def drill(rank, gpu, folder):
    def tell(what, text="yes"):
        (new := folder / f"{what}.new").write_text(text)
        new.rename(folder / what)

    def hear(what):
        return wait_for(lambda: (folder / what).exists() and (folder / what).read_text(), what, PATIENCE_S)

    for epoch in (1, 2):
        group = NcclGroup(gpu.device, rank, ["127.0.0.1:1"] * 2)
        if rank == 0:
            tell(f"rendezvous-{epoch}", group.open())
        group.join(hear(f"rendezvous-{epoch}"))
        tell(f"transports-{rank}", f"{group.transports}")
        graph, buffers = _capture_and_replay(group, gpu)
        tell(f"replayed-{epoch}-{rank}")
        hear(f"replayed-{epoch}-{1 - rank}")

        if epoch == 1 and rank == 0:
            group.replay(graph.replay)
            time.sleep(_STUCK_S)
            assert not gpu.is_idle(), "a collective ended without its peer"
        elif epoch == 1:
            # Like a frozen peer, it gives the other's abort no help.
            hear("left-1-0")
        seconds = _leave(group, graph, gpu)
        del buffers
        assert seconds < ABORT_LIMIT_S, f"the abort took {seconds:.1f} s"
        tell(f"left-{epoch}-{rank}", f"{seconds:.2f}")


def _capture_and_replay(group, gpu):
    """Returns the graph, and the tensors that must live as long as it may run."""
    ramps = [torch.arange(size, device=gpu.device).remainder(251).float() for size in _SIZES]
    inputs = [torch.zeros_like(ramp) for ramp in ramps]
    tokens = torch.zeros(3, dtype=torch.int32, device=gpu.device)

    def collectives():
        return [group.all_reduce(x) for x in inputs], group.broadcast(tokens)

    def check(number, launch):
        for x, ramp in zip(inputs, ramps, strict=True):
            x.copy_(ramp * (group.rank + 1) + number)
        tokens.fill_(10 * number + group.rank)
        sums, received = launch()
        wait_for(gpu.is_idle, "the collectives", PATIENCE_S)
        for total, ramp in zip(sums, ramps, strict=True):
            assert torch.equal(total, 3 * ramp + 2 * number), f"the sums of round {number} are wrong"
        assert received.tolist() == [10 * number] * 3

    def replay():
        group.replay(graph.replay)
        return outputs

    # A shard runs a size eagerly before it captures it, and eager collectives follow its replays.
    check(1, collectives)
    graph, outputs = gpu.capture(collectives)
    for number, launch in enumerate((replay, replay, collectives, replay), start=2):
        check(number, launch)
    return graph, (inputs, tokens, outputs)


def _leave(group, graph, gpu):
    """In the order of a worker's abort and `Rank.leave`. Returns the time that it took."""
    started = time.monotonic()
    group.abort()
    with pytest.raises(GroupAbortedError):
        group.replay(graph.replay)
    graph.reset()
    group.close()
    devices.check(gpu.device)
    seconds = time.monotonic() - started
    wait_for(gpu.is_idle, "the aborted collective to end", ABORT_LIMIT_S)
    return seconds


if __name__ == "__main__":
    # A hang then shows where it is.
    faulthandler.dump_traceback_later(2 * PATIENCE_S, exit=True)
    drill(int(sys.argv[1]), Gpu(int(sys.argv[2])), Path(sys.argv[3]))
