"""A matrix product from 4-bit or 8-bit weights, in Triton.

Shapes: x is [T, K], the bias is [N] or absent, out is [T, N], and parts is float32 [splits, T, N]. All are contiguous,
    and any may hold more than 2^31 elements. `words` and `groups` are those of `PackedWeight`, with PADDED_N rows.
Work: a program makes a tile of the transposed output. The weights are then the left operand, which every tensor core
    takes from registers, where they are unpacked, and a decode's few tokens lie along the instruction's short side.
Order: a weight is (code - zero) * scale, rounded once to the type of x. Each split has one float32 sum for each output,
    over its steps in ascending order. Then the splits are added in ascending order; then the bias; then one rounding.
Speed: in decode, the bandwidth of the weights, and the instructions that unpack them. In prefill, the tensor cores.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from phalanx.kernels.cuda.products import quantized_weight
from phalanx.kernels.cuda.products.tiling import awaited, own_tile, store_sums

LANES = tl.constexpr(quantized_weight.LANES)

# The float16 1024, whose last place is worth one. With a code in its low bits it is 1024 + code, with no conversion.
_MAGIC = tl.constexpr(0x6400)
# The halves of $2 & $3 | $4. From plain operators LLVM makes four instructions of this one.
_MASK_PAIR = tl.constexpr("{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xea; mov.b32 {$0, $1}, pair; }")


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _unpack(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """int32 [rows, words] -> float16 [rows, columns], each 1024 + code. No value leaves its thread."""
    ROWS: tl.constexpr = words.shape[0]
    OWN: tl.constexpr = words.shape[1] // LANES
    DEPTH: tl.constexpr = words.shape[1] * 32 // BITS
    shifts = tl.arange(0, 16 // BITS) * BITS
    pairs = words.reshape(ROWS, LANES, OWN)[:, :, :, None] >> shifts[None, None, None, :]
    mask = tl.full(pairs.shape, ((1 << BITS) - 1) * 0x10001, tl.int32)
    magic = tl.full(pairs.shape, _MAGIC * 0x10001, tl.int32)
    low, high = tl.inline_asm_elementwise(
        _MASK_PAIR, "=h,=h,r,r,r", [pairs, mask, magic], (tl.float16, tl.float16), is_pure=True, pack=1
    )
    codes = tl.join(low, high)
    return codes.reshape(ROWS, LANES, DEPTH // (LANES * 2), 2).permute(0, 2, 1, 3).reshape(ROWS, DEPTH)


@triton.jit
def _dequantize(codes: tl.tensor, groups: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = codes.shape[0]
    DEPTH: tl.constexpr = codes.shape[1]
    GROUPS: tl.constexpr = groups.shape[1]
    levels = codes.reshape(ROWS, GROUPS, DEPTH // GROUPS) - _half(groups >> 16 | _MAGIC)[:, :, None]
    scales = _half(groups)[:, :, None]
    if dtype != tl.float16:
        levels, scales = levels.to(tl.float32), scales.to(tl.float32)
    return (levels * scales).to(dtype).reshape(ROWS, DEPTH)


# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
@triton.jit(do_not_specialize=["T", "split_steps"])
def packed_product(
    out: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    PADDED_N: tl.tensor,
    K: tl.tensor,
    split_steps: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    AWAIT_PRODUCTS: tl.constexpr,
) -> None:
    """Grid [ceil(T / TOKENS) * ceil(N / FEATURES), splits]. One split fills out, and several fill parts."""
    tokens, features = own_tile(T, N, TOKENS, FEATURES)
    WORDS: tl.constexpr = DEPTH * BITS // 32
    GROUPS: tl.constexpr = (DEPTH + GROUP_SIZE - 1) // GROUP_SIZE
    terms = tl.arange(0, DEPTH)[:, None]
    x += tokens.to(tl.int64) * K + terms
    words += features * WORDS + tl.arange(0, WORDS)[None, :]
    group_offsets = features * GROUPS + tl.arange(0, GROUPS)[None, :]
    stride = PADDED_N.to(tl.int64)
    start = tl.program_id(1) * split_steps
    sums = tl.zeros([FEATURES, TOKENS], tl.float32)
    for step in range(start, tl.minimum(start + split_steps, tl.cdiv(K, DEPTH))):
        codes = _unpack(tl.load(words + stride * WORDS * step), BITS)
        own_groups = tl.load(groups + stride * GROUPS * (step // (GROUP_SIZE * GROUPS // DEPTH)) + group_offsets)
        inputs = tl.load(x + step * DEPTH, (tokens < T) & (terms < K - step * DEPTH), 0.0)
        weights = _dequantize(codes, own_groups, inputs.dtype)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        if AWAIT_PRODUCTS:
            sums = awaited(sums)
    store_sums(out, parts, bias, sums, tokens, features, T, N)


@triton.jit(do_not_specialize=["first", "stop"])
def widen_packed(
    out: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    PADDED_N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid [steps, ceil((stop - first) / FEATURES)]. out is those rows. `first` is a multiple of FEATURES."""
    WORDS: tl.constexpr = DEPTH * BITS // 32
    GROUPS: tl.constexpr = (DEPTH + GROUP_SIZE - 1) // GROUP_SIZE
    step, rows = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[:, None]
    features, columns, stride = first + rows, step * DEPTH + tl.arange(0, DEPTH)[None, :], PADDED_N.to(tl.int64)
    codes = _unpack(tl.load(words + (stride * step + features) * WORDS + tl.arange(0, WORDS)[None, :]), BITS)
    groups += (stride * (step // (GROUP_SIZE * GROUPS // DEPTH)) + features) * GROUPS
    weights = _dequantize(codes, tl.load(groups + tl.arange(0, GROUPS)[None, :]), out.dtype.element_ty)
    tl.store(out + rows.to(tl.int64) * K + columns, weights, (features < stop) & (columns < K))
