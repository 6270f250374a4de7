"""Products in which each row has its own matrix, from several: those of experts. A matrix of minifloats is one of one.

Shapes: x is [rows of input, K] and out is [P, N], for P choices. A matrix is [N, K], or `Codes` with its own K.
Work: a program takes up to ROWS choices of one expert, and SIDE of its outputs. An expert with none is never read.
Order: one float32 sum for each output, over K in ascending tiles; then the bias; then one rounding. Codes are widened
    exactly and multiplied a group's part at a time, and each such sum is scaled in float32. With row scales, a group's
    scale is widened with its codes, and the row's multiplies the finished sum. The tiles depend on the type and the GPU
    alone, so a row's bits depend on neither its batch nor its share of the outputs.
Speed: in decode, the bandwidth of the chosen experts. In prefill the tiles, which are small, to limit padding.
"""

# mypy: allow-untyped-decorators

from collections.abc import Iterable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.experts import Experts, Routing, address_table
from phalanx.kernels.ops import Weight
from phalanx.kernels.safe_linear import Codes

_PARTS = tl.constexpr(6)
_ALIGNMENT_BYTES = 128


def stack(weights: Iterable[Weight], count: int) -> list[Weight]:
    """Moves `count` weights, one at a time, into one allocation for each of their parts.

    torch cuts allocations of 1 to 10 MiB from segments of 20, so separate experts can waste a tenth of the GPU.
    """
    banks: dict[str, Tensor] = {}
    moved = []
    for expert, weight in enumerate(weights):
        parts = {name: part for name, part in vars(weight).items() if isinstance(part, Tensor)}
        for name, part in parts.items():
            if not expert:
                banks[name] = part.new_empty(count, part.numel() + -part.nbytes % _ALIGNMENT_BYTES // part.itemsize)
            parts[name] = banks[name][expert, : part.numel()].view(part.shape).copy_(part)
        moved.append(replace(weight, **parts))  # type: ignore[arg-type]
    return moved


def join(weights: list[Weight], device: torch.device) -> Experts:
    rows = [
        (w.data, w.bias, *((w.zeros, w.scales, w.sources, w.row_scales) if isinstance(w, Codes) else [None] * 4))
        for w in weights
    ]
    return Experts(weights, address_table(rows, device))


def grouped_linear(x: Tensor, experts: Experts, routing: Routing | None, architecture: int) -> Tensor:
    """`Ops.expert_linear` on the calling thread's current GPU, or with no routing `Ops.linear` by the only matrix."""
    first, count = experts.weights[0], len(experts.weights)
    choices = len(routing.order) if routing else len(x)
    out = x.new_empty(choices, first.rows)
    # With 32 rows, no architecture takes the paths of triton_bugs.py.
    rows, side, depth = (16, 32, 16) if x.dtype == torch.float32 or architecture < 80 else (32, 64, 64)
    coding = {"K": first.columns, "BITS": 0, "GROUP": 0, "IS_FLOAT": False, "HAS_SOURCES": False, "BY_ROW": False}
    if isinstance(first, Codes):
        stored, group = first.data.shape[1] * 8 // first.bits, first.group_size
        coding = {"K": stored, "BITS": first.bits, "GROUP": group, "IS_FLOAT": first.is_float}
        coding |= {"HAS_SOURCES": first.sources is not None, "BY_ROW": first.row_scales is not None}
        if first.row_scales is None or first.sources is not None:
            depth = min(depth, group)
    if choices:
        product[choices // rows + count, -(-first.rows // side)](
            *(out, x, experts.addresses, routing and routing.order, routing and routing.starts),
            *(choices, choices // len(x), count, first.rows, first.columns),
            **coding,
            HAS_BIAS=first.bias is not None,
            ROWS=rows,
            SIDE=side,
            DEPTH=depth,
            num_stages=3,
            enable_fp_fusion=True,
        )
    return out


@triton.jit
def _pointer(addresses: tl.tensor, part: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    """Every tensor starts an allocation, or an aligned row of one from `stack`."""
    return tl.multiple_of(tl.load(addresses + part).to(tl.pointer_type(kind)), 16)


@triton.jit
def _minifloats(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E4M3 or E2M1. Read as a normal number, a subnormal is too large by what it lacks of the least normal one."""
    FRACTION: tl.constexpr = 3 if BITS == 8 else 1
    BIAS: tl.constexpr = 7 if BITS == 8 else 1
    magnitude = (((codes & ((1 << (BITS - 1)) - 1)) << (23 - FRACTION)) + ((127 - BIAS) << 23)).to(
        tl.float32, bitcast=True
    )
    magnitude = tl.minimum(magnitude, 2 * magnitude - 2.0 ** (1 - BIAS))
    return tl.where((codes >> (BITS - 1)) != 0, -magnitude, magnitude)


@triton.jit
def _row_scaled_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """DEPTH columns of FP8 or NVFP4, before their rows' scales, and zeros from K on.

    An E2M1 code times its E4M3 scale has six significant bits, and is at most 2,688. Every type holds that exactly.
    """
    SIDE: tl.constexpr = weight.shape[0]
    places = done // (8 // BITS) + tl.arange(0, DEPTH * BITS // 8)[None, :]
    codes = tl.load(weight + places, places < K * BITS // 8, 0).to(tl.int32)
    if BITS == 8:
        numbers = _minifloats(codes, 8)
    else:
        groups = done // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
        factors = _minifloats(tl.load(scales[:, None] + groups, groups < K // GROUP, 0).to(tl.int32), 8)
        numbers = _minifloats(tl.interleave(codes & 15, codes >> 4), 4)
        numbers = tl.reshape(tl.reshape(numbers, [SIDE, DEPTH // GROUP, GROUP]) * factors[:, :, None], [SIDE, DEPTH])
    return numbers


@triton.jit(do_not_specialize=["choices", "share", "count"])
def product(
    out: tl.tensor,
    x: tl.tensor,
    addresses: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    choices: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    N: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    HAS_SOURCES: tl.constexpr,
    BY_ROW: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid [P // ROWS + E, ceil(N / SIDE)]. Expert e starts at tile starts[e] // ROWS + e, so each has enough."""
    tile = tl.program_id(0)
    if starts is None:
        first = tile * ROWS
        stop = choices
    else:
        expert = 0
        beyond = count
        while beyond - expert > 1:
            middle = (expert + beyond) // 2
            reached = tl.load(starts + middle) // ROWS + middle <= tile
            expert = tl.where(reached, middle, expert)
            beyond = tl.where(reached, beyond, middle)
        start = tl.load(starts + expert)
        first = start + (tile - start // ROWS - expert) * ROWS
        stop = tl.load(starts + expert + 1)
        addresses += expert * _PARTS
    if first >= stop:
        return

    # Rows and outputs past the end repeat the last, and are not stored.
    places, wanted = first + tl.arange(0, ROWS), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    rows, features = tl.minimum(places, stop - 1), tl.minimum(wanted, N - 1).to(tl.int64)
    if order is not None:
        rows = tl.load(order + rows)
    x += (rows // share).to(tl.int64)[:, None] * columns
    kind: tl.constexpr = out.dtype.element_ty
    if BITS == 0:
        weight = _pointer(addresses, 0, kind) + features[:, None] * K
    else:
        weight = _pointer(addresses, 0, tl.uint8) + features[:, None] * (K * BITS // 8)
        if BY_ROW:
            scales = _pointer(addresses, 3, tl.uint8) + features * (K // GROUP)
        elif IS_FLOAT:
            scales = _pointer(addresses, 3, tl.uint8 if BITS == 4 else tl.float32) + features * (K // GROUP)
        else:
            zeros = _pointer(addresses, 2, tl.uint8) + features * (K // GROUP)
            scales = _pointer(addresses, 3, tl.float16) + features * (K // GROUP)
    sums = tl.zeros([ROWS, SIDE], tl.float32)
    for done in range(0, K, DEPTH):
        terms = done + tl.arange(0, DEPTH)[None, :]
        if HAS_SOURCES:
            left = tl.load(x + tl.load(_pointer(addresses, 4, tl.int32) + terms))
        else:
            left = tl.load(x + terms, terms < K, 0.0)
        if BITS == 0:
            sums = tl.dot(left, tl.trans(tl.load(weight + terms, terms < K, 0.0)), sums, input_precision="ieee")
        elif BY_ROW:
            right = _row_scaled_tile(weight, scales, done, K, BITS, GROUP, DEPTH)
            sums = tl.dot(left, tl.trans(right.to(kind)), sums, input_precision="ieee")
        else:
            codes = tl.load(weight + done * BITS // 8 + tl.arange(0, DEPTH * BITS // 8)[None, :]).to(tl.int32)
            if BITS == 4:
                codes = tl.interleave(codes & 15, codes >> 4)
            if IS_FLOAT:
                right = _minifloats(codes, BITS)
            else:
                right = (codes - tl.load(zeros + done // GROUP).to(tl.int32)[:, None]).to(tl.float32)
            part = tl.dot(left, tl.trans(right.to(kind)), input_precision="ieee")
            if IS_FLOAT and BITS == 4:
                scale = (tl.load(scales + done // GROUP).to(tl.int32) << 23).to(tl.float32, bitcast=True)
            else:
                scale = tl.load(scales + done // GROUP).to(tl.float32)
            sums = tl.fma(part, scale[None, :], sums)
    if BY_ROW:
        sums *= tl.load(_pointer(addresses, 5, tl.float32) + features)[None, :]
    if HAS_BIAS:
        sums += tl.load(_pointer(addresses, 1, kind) + features).to(tl.float32)[None, :]
    stored = (places < stop)[:, None] & (wanted < N)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + features[None, :], sums, stored)
