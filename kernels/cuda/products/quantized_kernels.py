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

LANES = tl.constexpr(quantized_weight.LANES)

# Programs that run together cover this many tiles of tokens, and so find each other's weights in L2.
_BAND = tl.constexpr(8)
# The float16 1024, whose last place is worth one. With a code in its low bits it is 1024 + code, with no conversion.
_MAGIC = tl.constexpr(0x6400)
# The halves of $2 & $3 | $4. From plain operators LLVM makes four instructions of this one.
_MASK_PAIR = tl.constexpr("{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xea; mov.b32 {$0, $1}, pair; }")

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16, or ceased to be.
_kernel = triton.jit(do_not_specialize=["T", "split_steps", "splits"])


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


@_kernel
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
    band_programs = _BAND * tl.cdiv(N, FEATURES)
    band_start = tl.program_id(0) // band_programs * _BAND
    band_height = tl.minimum(tl.cdiv(T, TOKENS) - band_start, _BAND)
    within = tl.program_id(0) % band_programs
    tokens = (band_start + within % band_height) * TOKENS + tl.arange(0, TOKENS)[None, :]
    features = within // band_height * FEATURES + tl.arange(0, FEATURES)[:, None]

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
            # A use of the sums makes Triton wait for the product here. ptxas then drops the move. See triton_bugs.py.
            sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)

    places = (tl.program_id(1).to(tl.int64) * T + tokens) * N + features
    wanted = (tokens < T) & (features < N)
    if tl.num_programs(1) > 1:
        tl.store(parts + places, sums, wanted)
    else:
        if bias is not None:
            sums += tl.load(bias + features, features < N, 0.0).to(tl.float32)
        tl.store(out + places, sums, wanted)


@_kernel
def add_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    FEATURES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid [T, ceil(N / FEATURES)]."""
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    places = tl.program_id(0).to(tl.int64) * N + features
    stride = tl.num_programs(0).to(tl.int64) * N
    sums = tl.zeros([FEATURES], tl.float32)
    # Unrolled, so that no load waits for the one before it.
    for split in tl.static_range(MAX_SPLITS):
        sums += tl.load(parts + stride * split + places, features < tl.where(split < splits, N, 0), 0.0)
    if bias is not None:
        sums += tl.load(bias + features, features < N, 0.0).to(tl.float32)
    tl.store(out + places, sums, features < N)
