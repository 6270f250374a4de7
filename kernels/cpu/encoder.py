"""Checks the inputs of an encoder's attention and of pooling, and puts them in the order of the kernels' parameters."""

from torch import Tensor, float32, int32

from phalanx.kernels.cpu.stream import Arguments, check
from phalanx.kernels.ops import POOL_MODES, PoolMode

_LARGEST_HEAD = 256
"""A kernel's thread holds a tile of queries on its stack."""


def attention_arguments(qkv: Tensor, query_starts: Tensor, heads: int, longest: int) -> Arguments:
    _, width = check("qkv", qkv, float32, None, None)
    (bounds,) = check("query_starts", query_starts, int32, None)
    if heads < 1 or width % (3 * heads) or not 0 < width // (3 * heads) <= _LARGEST_HEAD:
        raise ValueError(f"{width} columns are not 3 x {heads} heads of a size from 1 to {_LARGEST_HEAD}.")
    return qkv, query_starts, max(bounds - 1, 0), longest, heads, width // (3 * heads)


def pooling_arguments(x: Tensor, spans: Tensor, sums: Tensor, mode: PoolMode) -> Arguments:
    _, width = check("x", x, float32, None, None)
    count, _ = check("spans", spans, int32, None, 3)
    check("sums", sums, float32, count, width)
    return x, spans, count, width, POOL_MODES.index(mode), sums
