"""A matrix product from weights that lie row by row: dense ones, a router's float32 ones, FP8, MXFP4 and NVFP4.

Shapes: x is [T, K], the weight has N rows of `width` elements, the bias and row_scales are [N] or absent, and out is
    [T, N]. FP8's `scales` are [groups, N], and FP4's are [N, groups]. With x_scales, as in `Rounded`, x and the weight
    are both E4M3. All are contiguous, and any may hold more than 2^31 elements.
Work: a program makes a tile of the transposed output. The weights are then the left operand, which every tensor core
    takes from registers, where they are widened, and a decode's few tokens lie along the instruction's short side.
Order: each split has one float32 sum for each output, over K in ascending order. FP4 is widened with its group's scale.
    FP8 with scales for groups, or with rounded inputs, is summed a step at a time, and each step's sum is scaled and
    added in float32; FP8 tensor cores keep too few bits for a longer one. Then come the row's scale, the other splits
    in ascending order, the bias, and one rounding. Only the splits and the depth of those steps change the order.
Speed: in decode, the bandwidth of the weights. In prefill, the tensor cores.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.products.tiling import awaited, own_tile, store_sums
from phalanx.kernels.cuda.widening import widen_e4m3, widen_mxfp4, widen_nvfp4

_TF32_BITS = tl.constexpr(-1 << 13)


@triton.jit
def _weights(
    weight: tl.tensor,
    scales: tl.tensor,
    features: tl.tensor,
    step: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    kind: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[FEATURES, DEPTH], with zeros beyond the matrix. FP8 still lacks its scales."""
    ELEMENTS: tl.constexpr = DEPTH if CODING == "plain" or CODING == "float32" else DEPTH // 2
    places, rows = tl.arange(0, ELEMENTS)[None, :], features.to(tl.int64)
    present = (features < N) & (places < width - step * ELEMENTS)
    numbers = tl.load(weight + rows * width + places + step * ELEMENTS, present, 0.0)
    if CODING == "fp8":
        numbers = widen_e4m3(numbers, kind)
    elif CODING == "mxfp4" or CODING == "nvfp4":
        GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
        own = step // (GROUP * GROUPS // DEPTH) * GROUPS + tl.arange(0, GROUPS)[None, :]
        factors = tl.load(scales + rows * groups + own, (features < N) & (own < groups), 0)
        numbers = widen_mxfp4(numbers, factors, kind) if CODING == "mxfp4" else widen_nvfp4(numbers, factors, kind)
    return numbers


@triton.jit
def _float32_dot(weights: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """TF32 holds a 16-bit input exactly, and two TF32 numbers hold all but the last two bits of a weight."""
    most = (weights.to(tl.int32, bitcast=True) & _TF32_BITS).to(tl.float32, bitcast=True)
    inputs = inputs.to(tl.float32)
    return tl.dot(most, inputs, tl.dot(weights - most, inputs, input_precision="tf32"), input_precision="tf32")


@triton.jit(do_not_specialize=["T", "split_steps"])
def product(
    out: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    split_steps: tl.tensor,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    AWAIT_PRODUCTS: tl.constexpr,
) -> None:
    """Grid [ceil(T / TOKENS) * ceil(N / FEATURES), splits]. GROUP is 0 without scales for groups."""
    tokens, features = own_tile(T, N, TOKENS, FEATURES)
    terms = tl.arange(0, DEPTH)[:, None]
    x += tokens.to(tl.int64) * K + terms
    kind: tl.constexpr = x.dtype.element_ty
    start = tl.program_id(1) * split_steps
    sums = tl.zeros([FEATURES, TOKENS], tl.float32)
    # Only a loop that names its stages also loads ahead what no tensor core takes, such as the scales.
    for step in tl.range(start, tl.minimum(start + split_steps, tl.cdiv(K, DEPTH)), num_stages=STAGES):
        weights = _weights(weight, scales, features, step, N, width, groups, kind, CODING, GROUP, DEPTH)
        inputs = tl.load(x + step * DEPTH, (tokens < T) & (terms < K - step * DEPTH), 0.0)
        if x_scales is not None:
            part = tl.dot(weights, inputs)
            if GROUP:
                part *= tl.load(scales + step * N + features, features < N, 0.0)
            sums = tl.fma(part, tl.load(x_scales + (step * T if GROUP else 0) + tokens, tokens < T, 0.0), sums)
        elif CODING == "fp8" and GROUP:
            factors = tl.load(scales + step // (GROUP // DEPTH) * N + features, features < N, 0.0)
            sums = tl.fma(tl.dot(weights, inputs, input_precision="ieee"), factors, sums)
        elif CODING == "float32":
            # Tensor cores cut their sums short instead of rounding them, and over a whole row that would add up.
            sums += _float32_dot(weights, inputs)
        else:
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
            if AWAIT_PRODUCTS and CODING != "plain":
                sums = awaited(sums)
    if row_scales is not None:
        # A plain product might be fused with the bias in one compilation, and not in another.
        sums = tl.fma(sums, tl.load(row_scales + features, features < N, 0.0), 0.0)
    store_sums(out, parts, bias, sums, tokens, features, T, N)


@triton.jit(do_not_specialize=["first", "stop"])
def widen_rows(
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid [ceil(K / DEPTH), ceil((stop - first) / FEATURES)]. out is those rows, with all scales, rounded once."""
    step, rows = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[:, None]
    features, columns = first + rows, step * DEPTH + tl.arange(0, DEPTH)[None, :]
    numbers = _weights(weight, scales, features, step, stop, width, groups, out.dtype.element_ty, CODING, GROUP, DEPTH)
    if row_scales is not None:
        numbers *= tl.load(row_scales + features, features < stop, 0.0)
    elif CODING == "fp8":
        numbers *= tl.load(scales + step // (GROUP // DEPTH) * N + features, features < stop, 0.0)
    tl.store(out + rows.to(tl.int64) * K + columns, numbers, (features < stop) & (columns < K))
