"""Which part of a model each rank holds."""

from dataclasses import dataclass
from itertools import pairwise

_WORTHWHILE = 0.9
"""A KV head or a block is shared between ranks only if that leaves the busiest with at most this share of its work."""


def split(count: int, parts: int, unit: int = 1) -> list[range]:
    """Cuts range(count) into nearly equal parts, the larger first, on multiples of `unit` if there is enough."""
    if count < parts * unit:
        unit = 1
    base, extra = divmod(-(-count // unit), parts)
    edges = [min(count, (part * base + min(part, extra)) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def whole_or_half(count: int, parts: int, unit: int) -> int:
    """The unit for `split`: half of `unit`, if whole ones are far from even."""
    whole, halved = (len(split(count, parts, each)[0]) for each in (unit, unit // 2))
    return unit // 2 if halved <= _WORTHWHILE * whole else unit


@dataclass(frozen=True)
class Heads:
    """A run of attention heads. Each of its KV heads serves the same number of its query heads."""

    query: range
    kv: range
    muted: bool = False
    """With more ranks than heads, the rank repeats another's head and its output is zero."""


def split_heads(query_heads: int, kv_heads: int, size: int) -> list[Heads]:
    """Ranks take whole KV groups. If ranks outnumber groups, they share out a group and each copies its KV head."""
    group = query_heads // kv_heads
    if size <= kv_heads:
        return [Heads(range(kv.start * group, kv.stop * group), kv) for kv in split(kv_heads, size)]
    plan = []
    for kv_head, ranks in enumerate(split(size, kv_heads)):
        first = kv_head * group
        for part in split(group, len(ranks)):
            query = range(first + part.start, first + part.stop) if part else range(first, first + 1)
            plan.append(Heads(query, range(kv_head, kv_head + 1), muted=not part))
    return plan


def balance_heads(query_heads: int, kv_heads: int, size: int) -> list[list[Heads]]:
    """Each rank's runs. Like `split_heads`, but if that is far from even, neighbours share a group and its KV head.

    The largest cache never grows by it, so the ranks have room for as many blocks.
    """
    whole = split_heads(query_heads, kv_heads, size)
    cut = [_runs(query, query_heads // kv_heads) for query in split(query_heads, size)]
    lighter = -(-query_heads // size) <= _WORTHWHILE * max(len(heads.query) for heads in whole)
    fits = max(sum(len(run.kv) for run in runs) for runs in cut) <= max(len(heads.kv) for heads in whole)
    return cut if lighter and fits else [[heads] for heads in whole]


def _runs(query: range, group: int) -> list[Heads]:
    """The end of a group, whole groups, and the start of a group: those that `query` has."""
    inner = -(-query.start // group) * group, query.stop // group * group
    edges = sorted({query.start, query.stop, *(edge for edge in inner if edge in query)})
    return [Heads(range(start, stop), range(start // group, -(-stop // group))) for start, stop in pairwise(edges)]


def scaled(heads: range, size: int) -> range:
    """The elements of these heads."""
    return range(heads.start * size, heads.stop * size)
