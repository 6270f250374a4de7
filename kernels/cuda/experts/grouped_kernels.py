"""Products in which each row has its own matrix, from several: those of experts.

Shapes: x is [rows of input, columns], out is [P, N] for P choices, and parts is float32 [splits, P, N]. A matrix is
    [N, K], or `Codes` with its own K. If x holds E4M3 codes, x_scales is that of `Rounded`.
Work: a program takes up to TOKENS choices of one expert, and FEATURES of its outputs. An expert with none is never
    read. The weights are the left operand, so that a decode's few choices lie along the instruction's short side.
Order: each split has one float32 sum for each output, over K in ascending steps; then the row's scales; then, in the
    first split, the bias. The splits are added in ascending order, and rounded once. Weights are widened as widening.py
    says. FP8 with a scale for each group is multiplied a step at a time, and each such sum is scaled in float32.
Speed: in decode, the bandwidth of the chosen experts. In prefill, the tensor cores, less the tiles' padding.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda import widening
from phalanx.kernels.cuda.products.rounding import FP8_GROUP

# The columns of the address table.
_DATA, _BIAS, _ZEROS, _SCALES, _SOURCES, _ROW_SCALES, _PARTS = map(tl.constexpr, range(7))
# Programs that run together cover this many tiles of choices, and so find each other's weights in L2.
_BAND = tl.constexpr(8)
_INPUT_GROUP = tl.constexpr(FP8_GROUP)


@triton.jit
def _pointer(addresses: tl.tensor, part: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    """Every tensor is an aligned row of a bank."""
    return tl.multiple_of(tl.load(addresses + part).to(tl.pointer_type(kind)), 16)


@triton.jit
def _find_tile(
    starts: tl.tensor, count: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place in `order`, and the end of that expert's places. Past the last tile, 0 and 0.

    All starts are read at once, because each turn of a binary search would wait for memory.
    """
    experts = tl.arange(0, EXPERTS)
    firsts, stops = tl.load(starts + experts, experts < count, 0), tl.load(starts + experts + 1, experts < count, 0)
    tiles = tl.cdiv(stops - firsts, TOKENS)
    within = tile - tl.cumsum(tiles, 0) + tiles
    is_own = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(is_own, experts, 0))
    return expert, tl.sum(tl.where(is_own, firsts + within * TOKENS, 0)), tl.sum(tl.where(is_own, stops, 0))


# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
@triton.jit(do_not_specialize=["choices", "share", "count", "tiles", "groups"])
def expert_product(
    out: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    addresses: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    choices: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    items: tl.tensor,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_SOURCES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    AWAIT_PRODUCTS: tl.constexpr,
) -> None:
    """Grid [tiles * ceil(N / FEATURES), splits]. One split fills out, and several fill parts.

    `share` choices have one input. A matrix's row has `groups` scales, and `items` items: pairs of codes if they are to
    be widened, and otherwise numbers. Triton sees that rows are aligned only if `items` is an argument.
    """
    band_programs = _BAND * tl.cdiv(N, FEATURES)
    band_start = tl.program_id(0) // band_programs * _BAND
    band_height = tl.minimum(tiles - band_start, _BAND)
    within = tl.program_id(0) % band_programs
    expert, first, stop = _find_tile(starts, count, band_start + within % band_height, EXPERTS, TOKENS)
    if first >= stop:
        return

    kind: tl.constexpr = out.dtype.element_ty
    WIDENS: tl.constexpr = CODING != "dense" and x_scales is None
    IS_INTEGER: tl.constexpr = CODING == "int4" or CODING == "int8"
    BITS: tl.constexpr = 4 if CODING == "int4" or CODING == "mxfp4" or CODING == "nvfp4" else 8
    item: tl.constexpr = (tl.uint8 if BITS == 4 else tl.uint16) if WIDENS else x.dtype.element_ty
    ITEMS: tl.constexpr = DEPTH // 2 if WIDENS else DEPTH
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP

    addresses += expert * _PARTS
    places = first + tl.arange(0, TOKENS)[None, :]
    present = places < stop
    chosen = tl.load(order + places, present, 0)
    x += (chosen // share).to(tl.int64) * columns
    # Outputs past the end repeat the last, and are not stored.
    wanted = within // band_height * FEATURES + tl.arange(0, FEATURES)[:, None]
    features = tl.minimum(wanted, N - 1)
    weight = _pointer(addresses, _DATA, item) + features.to(tl.int64) * items
    scale: tl.constexpr = tl.float32 if CODING == "block_fp8" else tl.float16 if IS_INTEGER else tl.uint8
    scales = _pointer(addresses, _SCALES, scale) + features * groups
    zeros = _pointer(addresses, _ZEROS, tl.uint8) + features * groups
    sources = _pointer(addresses, _SOURCES, tl.int32)

    steps = tl.cdiv(K, DEPTH)
    split_steps = tl.cdiv(steps, tl.num_programs(1))
    start = tl.program_id(1) * split_steps
    sums = tl.zeros([FEATURES, TOKENS], tl.float32)
    # Triton reads ahead what feeds no product, such as a block's scales, only if the loop itself names its stages.
    for step in tl.range(start, tl.minimum(start + split_steps, steps), num_stages=STAGES):
        terms = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(
            x + (tl.load(sources + terms, terms < K, 0) if HAS_SOURCES else terms), present & (terms < K), 0.0
        )
        own_items = step * ITEMS + tl.arange(0, ITEMS)[None, :]
        weights = tl.load(weight + own_items, own_items < items, 0.0)
        own_groups = step * DEPTH // GROUP + tl.arange(0, GROUPS)[None, :]
        if CODING != "dense" and CODING != "row_fp8":
            own_scales = tl.load(scales + own_groups, own_groups < groups, 0)
        if CODING == "mxfp4":
            weights = widening.widen_mxfp4(weights, own_scales, kind)
        elif CODING == "nvfp4":
            weights = widening.widen_nvfp4(weights, own_scales, kind)
        elif IS_INTEGER:
            own_zeros = tl.load(zeros + own_groups, own_groups < groups, 0) if HAS_ZEROS else None
            weights = widening.widen_integers(weights, own_zeros, own_scales, BITS, kind)
        elif WIDENS:
            weights = widening.widen_e4m3(weights, kind)

        if CODING == "block_fp8":
            part = tl.dot(weights, inputs, input_precision="ieee")
            if x_scales is not None:
                group_start = tl.cast(step * DEPTH // _INPUT_GROUP, tl.int64) * (choices // share)
                part *= tl.load(x_scales + group_start + chosen // share)
            sums = tl.fma(part, own_scales, sums)
        elif x_scales is not None:
            # The FP8 tensor cores of sm_90 keep only 14 bits of a sum, so each step's sum is added in float32.
            sums = tl.dot(weights, inputs, sums, max_num_imprecise_acc=DEPTH)
        else:
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
            if WIDENS and AWAIT_PRODUCTS:
                # A use of the sums makes Triton wait for the product here. See triton_bugs.py.
                sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)

    if CODING == "row_fp8" or CODING == "nvfp4":
        sums *= tl.load(_pointer(addresses, _ROW_SCALES, tl.float32) + features)
        if x_scales is not None:
            sums *= tl.load(x_scales + chosen // share)
    if HAS_BIAS:
        sums += tl.load(_pointer(addresses, _BIAS, kind) + features, tl.program_id(1) == 0, 0.0).to(tl.float32)
    outputs = (tl.program_id(1).to(tl.int64) * choices + chosen) * N + wanted
    if parts is not None:
        tl.store(parts + outputs, sums, present & (wanted < N) & (tl.num_programs(1) > 1))
    tl.store(out + outputs, sums, present & (wanted < N) & (tl.num_programs(1) == 1))


@triton.jit(do_not_specialize=["size", "splits"])
def add_splits(
    out: tl.tensor, parts: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr
) -> None:
    """Grid [ceil(size / BLOCK)], where size is P * N."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    # Unrolled, so that no load waits for the one before it.
    for split in tl.static_range(MAX_SPLITS):
        sums += tl.load(parts + size.to(tl.int64) * split + places, places < tl.where(split < splits, size, 0), 0.0)
    tl.store(out + places, sums, places < size)
