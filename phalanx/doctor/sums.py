"""Sums with known answers, through a group's own collectives."""

import statistics
import time

import torch
from torch import Tensor

from phalanx.errors import PhalanxError
from phalanx.kernels.ops import Ops
from phalanx.shard.collectives.group import Group

_ROUNDS = 5


def all_reduce_s(ops: Ops, group: Group, size_bytes: int, repeats: int) -> float:
    """The time of one all-reduce, in the median round. Every sum is checked."""
    places = torch.arange(size_bytes // ops.activation_dtype.itemsize, device=ops.device).view(-1, 1024)

    def term(rank: int) -> Tensor:
        # Small whole numbers, so that sums are exact in any order, in bfloat16 too.
        return ((places + rank) % 3 + 1).to(ops.activation_dtype)

    ours, expected = term(group.rank), sum(map(term, range(1, group.size)), term(0))
    times = []
    for _ in range(_ROUNDS):
        terms = [ours.clone() for _ in range(repeats)]
        # Lines the ranks up, and waits for the device.
        group.all_reduce(ours[:1].clone())[0, 0].item()
        started = time.perf_counter()
        totals = [group.all_reduce(x) for x in terms]
        totals[-1][0, 0].item()
        times.append((time.perf_counter() - started) / repeats)
        if wrong := max(int((total != expected).sum()) for total in totals):
            raise PhalanxError(f"{wrong:,} of {expected.numel():,} sums are wrong")
    return statistics.median(times)
