"""How many layers go in a cache group. The answer must not depend on the shard count, which a resize changes."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

MAX_GROUPS = 8
"""Each group costs the scheduler and the ranks one more block table for every sequence."""
MAX_MIXED_GROUPS = 16
"""For layers of several shapes, where a few small full-attention layers must balance many large sliding ones."""

_SHARD_COUNTS = 1, 2, 4, 8
_LENGTHS = 2048, 8192, 32_768, 131_072
_GROUP_COST = 0.01
"""One more group must save this share of the memory."""


class HeadShape(NamedTuple):
    """The KV heads of one layer in the whole model."""

    heads: int
    size: int


Counts = Mapping[tuple[int, HeadShape], int]
"""How many layers have each window and shape."""


def choose_depths(counts: Counts, max_model_len: int) -> dict[HeadShape, int]:
    """For each shape, the layers in a group that waste the least memory."""
    deepest: dict[HeadShape, int] = {}
    for (_, shape), count in sorted(counts.items()):
        deepest[shape] = max(deepest.get(shape, 0), count)
    # The deepest comes first, so a tie goes to the fewest groups.
    ranges = [range(depth, 0, -1) for depth in deepest.values()]
    options = (dict(zip(deepest, depths, strict=True)) for depths in itertools.product(*ranges))
    if len(deepest) == 1:
        allowed = (depths for depths in options if _groups(counts, depths) <= MAX_GROUPS)
        return min(allowed, key=lambda depths: _padding(counts, depths))
    allowed = (depths for depths in options if _groups(counts, depths) <= MAX_MIXED_GROUPS)
    return min(allowed, key=lambda depths: _mixed_cost(counts, depths, max_model_len))


def _groups(counts: Counts, depths: Mapping[HeadShape, int]) -> int:
    return sum(-(-count // depths[shape]) for (_, shape), count in counts.items())


def _padding(counts: Counts, depths: Mapping[HeadShape, int]) -> int:
    # Unused room in a group with no window counts double, because that group's blocks are held for longer.
    return sum(-count % depths[shape] * (1 if window else 2) for (window, shape), count in counts.items())


def _mixed_cost(counts: Counts, depths: Mapping[HeadShape, int], max_model_len: int) -> float:
    """The memory that a sequence takes over the memory that it needs, averaged over shard counts and lengths.

    A rank holds at least one whole head, so a shape with few heads stops shrinking before the others do.
    """
    ratios = []
    for shards, length in itertools.product(_SHARD_COUNTS, _LENGTHS):
        width = {shape: -(-shape.heads // shards) * shape.size for shape in depths}
        block, taken, needed = max(depth * width[shape] for shape, depth in depths.items()), 0, 0
        for (window, shape), count in counts.items():
            tokens = min(window or length, length, max_model_len)
            taken += tokens * -(-count // depths[shape]) * block
            needed += tokens * count * width[shape]
        ratios.append(taken / needed)
    return sum(ratios) / len(ratios) + _GROUP_COST * _groups(counts, depths)
