"""The two products of LoRA adapters: `shrink` multiplies by A, and `expand` by B. kernels/low_rank.py has the terms.

Shapes: x is [T, K] and out is [T, N]. Between them, float32 [spans, T, rows of A] has the sum over each span of K.
    A program takes a tile of neighbouring tokens, once for each slot among them, so tokens need no sorting.
Order: float32 sums over ascending tiles of a span, then over the spans, then over the rank. The default's spans depend
    on K alone, so no bit depends on the batch, the slot or the highest rank.
Speed: in decode, launch latency and the reading of each adapter. In prefill, the bandwidth of out.
"""

# mypy: allow-untyped-decorators

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda.tiles import MIN_DOT_SIDE, has_tensor_cores
from phalanx.kernels.low_rank import LowRankTerm
from phalanx.kernels.tuning.menus import Candidate

_LEAST_SPAN = 256
_MOST_DECODES = 256
"""A larger step is mostly prompts, whose tiles have one slot or two."""
_NO_SLOT = tl.constexpr(2**30)


class LowRankTile(NamedTuple):
    tokens: int
    features: int
    depth: int
    spans: int
    """The most that K is cut into, so that a few tokens still occupy many multiprocessors."""


def offer(dtype: torch.dtype, architecture: int, deterministic: bool) -> list[Candidate]:
    """No tile has 64 tokens, with which sm_90 and sm_100 would use other instructions."""
    default = LowRankTile(16, 128, 128, 8) if has_tensor_cores(dtype, architecture) else LowRankTile(16, 64, 32, 8)

    def candidate(tile: LowRankTile) -> Candidate:
        return Candidate("x".join(map(str, tile)), functools.partial(add_low_rank, tile), tile.spans == default.spans)

    if not has_tensor_cores(dtype, architecture):
        return [candidate(default)]
    # A tile of 32 tokens spills registers if it has more features, and from sm_100 if it has several spans.
    large = default._replace(tokens=32)
    offered = [
        candidate(default),
        *([replace(candidate(large), sizes=range(17, 2**62))] if architecture < 100 else []),
        replace(candidate(large._replace(spans=1)), sizes=range(129, 2**62)),
    ]
    return [each for each in offered if each.invariant or not deterministic]


def add_low_rank(tile: LowRankTile, x: Tensor, term: LowRankTerm, out: Tensor) -> Tensor:
    """`Ops.add_low_rank`, on the calling thread's current GPU. Returns `out`."""
    bank, (a, b), (tokens, columns), parts = term.bank, term.bank.plain, x.shape, term.bank.shape.parts
    span = max(-(-columns // (tile.spans * tile.depth)) * tile.depth, _LEAST_SPAN)
    sums = x.new_empty(-(-columns // span), tokens, a.shape[1], dtype=torch.float32)
    blocks, lanes = -(-tokens // tile.tokens), min(len(a), tokens, tile.tokens if tokens <= _MOST_DECODES else 2)
    shared = sums, term.slots, bank.places, tokens, bank.data.stride(0), bank.scales.stride(0), a.shape[1]
    options = {"PARTS": len(parts), "TOKENS": tile.tokens, "RANKS": MIN_DOT_SIDE, "enable_fp_fusion": True}
    shrink[blocks, len(sums) * a.shape[1] // MIN_DOT_SIDE, lanes](
        *(x, a, *shared, x.stride(0), a.stride(1)), K=columns, SPAN=span, DEPTH=tile.depth, num_stages=3, **options
    )
    expand[blocks, sum(-(-rows // tile.features) for rows in parts), lanes](
        *(out, b, *shared, out.stride(0), b.stride(1), bank.starts, bank.scales),
        SPANS=len(sums),
        SIDE=tile.features,
        ALIGNMENT=math.gcd(8, *parts),
        num_stages=1,
        **options,
    )
    return out


@triton.jit
def _slot_after(slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(slots > slot, slots, _NO_SLOT))


@triton.jit(do_not_specialize=["slots", "places", "T", "table_stride"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    sums: tl.tensor,
    slots: tl.tensor,
    places: tl.tensor,
    T: tl.tensor,
    slot_stride: tl.tensor,
    table_stride: tl.tensor,
    a_rows: tl.tensor,
    x_stride: tl.tensor,
    a_stride: tl.tensor,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Grid [ceil(T / TOKENS), spans * a_rows / RANKS, lanes]. The lanes take a tile's slots in turn."""
    span, first_row = tl.program_id(1) // (a_rows // RANKS), tl.program_id(1) % (a_rows // RANKS) * RANKS
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    rows = first_row + tl.arange(0, RANKS)[None, :]
    own = tl.load(slots + tokens, tokens < T, -1)
    slot, turn = _slot_after(own, -1), 0
    while slot < _NO_SLOT:
        used = 0
        for part in tl.static_range(PARTS):
            used += tl.load(places + 2 * (slot * table_stride + part) + 1)
        if (turn % tl.num_programs(2) == tl.program_id(2)) & (first_row < used):
            is_ours = (own == slot)[:, None]
            matrix = a + slot.to(tl.int64) * slot_stride + rows * a_stride
            total = tl.zeros([TOKENS, RANKS], tl.float32)
            for done in range(0, SPAN, DEPTH):
                terms = span * SPAN + done + tl.arange(0, DEPTH)
                left = tl.load(x + tokens[:, None] * x_stride + terms[None, :], is_ours & (terms[None, :] < K), 0.0)
                right = tl.load(matrix + terms[:, None], (rows < used) & (terms[:, None] < K), 0.0)
                total = tl.dot(left, right, total, input_precision="ieee")
            tl.store(sums + (span * T + tokens[:, None]) * a_rows + rows, total, is_ours)
        slot, turn = _slot_after(own, slot), turn + 1


@triton.jit(do_not_specialize=["slots", "places", "T", "table_stride", "starts", "scales"])
def expand(
    out: tl.tensor,
    b: tl.tensor,
    sums: tl.tensor,
    slots: tl.tensor,
    places: tl.tensor,
    T: tl.tensor,
    slot_stride: tl.tensor,
    table_stride: tl.tensor,
    a_rows: tl.tensor,
    out_stride: tl.tensor,
    b_stride: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    SPANS: tl.constexpr,
    SIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Grid [ceil(T / TOKENS), the tiles of SIDE features of each part in turn, lanes]."""
    part, start, stop, left_over = 0, 0, 0, tl.program_id(1)
    for each in tl.static_range(PARTS):
        low, high = tl.load(starts + each), tl.load(starts + each + 1)
        if left_over >= 0:
            part, start, stop = each, low + left_over * SIDE, high
        left_over -= tl.cdiv(high - low, SIDE)
    # Arithmetic that changes nothing tells the compiler that it may use wide loads.
    features = start // ALIGNMENT * ALIGNMENT + tl.arange(0, SIDE)[None, :]
    is_inside = features < stop // ALIGNMENT * ALIGNMENT
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    own = tl.load(slots + tokens, tokens < T, -1)
    slot, turn = _slot_after(own, -1), 0
    while slot < _NO_SLOT:
        entry = slot * table_stride + part
        first, rank = tl.load(places + 2 * entry), tl.load(places + 2 * entry + 1)
        if (turn % tl.num_programs(2) == tl.program_id(2)) & (rank > 0):
            is_ours = (own == slot)[:, None]
            matrix = b + slot.to(tl.int64) * slot_stride + features
            total = tl.zeros([TOKENS, SIDE], tl.float32)
            for done in range(0, rank, RANKS):
                terms = done + tl.arange(0, RANKS)
                shrunk = tl.zeros([TOKENS, RANKS], tl.float32)
                for span in tl.static_range(SPANS):
                    row = sums + (span * T + tokens[:, None]) * a_rows + first
                    shrunk += tl.load(row + terms[None, :], is_ours & (terms[None, :] < rank), 0.0)
                right = tl.load(matrix + terms[:, None] * b_stride, is_inside & (terms[:, None] < rank), 0.0)
                total = tl.dot(shrunk.to(right.dtype), right, total, input_precision="ieee")
            place = out + tokens[:, None] * out_stride + features
            before = tl.load(place, is_ours & is_inside).to(tl.float32)
            tl.store(place, before + tl.load(scales + entry) * total, is_ours & is_inside)
        slot, turn = _slot_after(own, slot), turn + 1
