"""Adapters of random numbers for the tests of `add_low_rank`, on any back end."""

import torch

from phalanx.kernels.low_rank import LowRankShape, LowRankTerm, even, new_banks

SHAPE = LowRankShape(70, (40, 5, 64))
RANKS = [(8, 0, 8), (3, 17, 1), (0, 0, 0), (20, 20, 20)]
"""For each slot, the rank of each part."""


def random_adapters(shape=SHAPE, ranks=RANKS, dtype=torch.bfloat16):
    """For each slot and part: A, B and the scale."""

    def part(rows, rank):
        a, b = torch.randn(rank, shape.columns) / shape.columns**0.5, torch.randn(rows, rank) / max(rank, 1) ** 0.5
        return a.to(dtype).float(), b.to(dtype).float(), 0.5 + float(torch.rand(1))

    return [[part(*sizes) for sizes in zip(shape.parts, each, strict=True)] for each in ranks]


def filled_bank(ops, adapters, shape=SHAPE, max_rank=20):
    """It lies between two other banks, and whatever no adapter has filled is NaN."""
    other = LowRankShape(16, (16,))
    banks, _ = new_banks([other, shape, other], len(adapters), max_rank, ops.low_rank_memory)
    for bank in banks:
        bank.data.fill_(torch.nan)
    for slot, parts in enumerate(adapters):
        first = 0
        for part, (a, b, scale) in reversed(list(enumerate(parts))):
            if len(a):
                ops.store_low_rank(banks[1], slot, part, first, a, b, scale)
                first += even(len(a))
    return banks[1]


def added(ops, bank, slots, x, base):
    x, out = (each.to(ops.device, ops.activation_dtype, copy=True) for each in (x, base))
    ops.add_low_rank(x, LowRankTerm(bank, torch.tensor(slots, dtype=torch.int32, device=ops.device)), out)
    return out.float().cpu()


def expected_sum(adapters, slots, x, base):
    terms = [
        torch.cat([scale * b @ (a @ row) for a, b, scale in adapters[slot]]) if slot >= 0 else torch.zeros_like(base[0])
        for slot, row in zip(slots, x, strict=True)
    ]
    return base + torch.stack(terms)
