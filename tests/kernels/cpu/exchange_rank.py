"""One rank of test_exchange.py: `python -m tests.kernels.cpu.exchange_rank FD RANK SIZE`."""

import functools
import os
import sys

import torch

from phalanx.kernels.cpu.exchange import Exchange
from phalanx.kernels.cpu.ops import CpuOps


def contribution(rank, *shape):
    """Spread over enough magnitudes that the order of a sum shows in its bits."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * 10.0 ** (rank % 2 * 3)


def take_part(fd, rank, size):
    ops = CpuOps(torch.float32, 1)
    exchange = Exchange(ops, fd, rank, size)
    os.close(fd)

    for count in (0, 1, 577, 200_003):
        x = contribution(rank, count)
        exchange.all_reduce(x)
        assert torch.equal(x, functools.reduce(torch.add, (contribution(r, count) for r in range(size))))
        ids = torch.arange(count, dtype=torch.int32) + rank
        exchange.broadcast(ids)
        assert torch.equal(ids, torch.arange(count, dtype=torch.int32))

    for rows, widths in [(0, [2, 2, 2]), (1, [3, 0, 5]), (7, [10_000, 30_001, 9]), (2, [70_000, 1, 140_000])]:
        x = contribution(rank, rows, widths[rank])
        parts = [contribution(r, rows, widths[r]) for r in range(size)]
        assert torch.equal(exchange.gather(x, widths[:size]), x if rank else torch.cat(parts, 1))
        halves = [half.contiguous() for half in x.tensor_split(2, 1)]
        assert torch.equal(exchange.all_gather(halves, widths[:size]), torch.cat(parts, 1))

    x, ids = torch.zeros(2, 4), torch.zeros(3, dtype=torch.int32)

    def forward():
        exchange.all_reduce(x)
        exchange.broadcast(ids)
        return exchange.gather(x, [4] * size)

    replay, entered = ops.capture(forward), exchange.entered
    for step in range(300):
        x.fill_(step * (rank + 1))
        ids.fill_(step + rank)
        assert (replay() == step * size * (size + 1) // 2).all()
        assert (ids == step).all()
    assert exchange.entered == entered + 900


if __name__ == "__main__":
    torch.set_num_threads(1)
    take_part(*map(int, sys.argv[1:]))
