"""Turns tiles of `Codes` into the tensor cores' operands, two codes at a time and with no conversion instructions.

A decode reads about 30 four-bit codes in each cycle of a multiprocessor, which leaves four instructions for each code.
So masks move a pair of codes into the fields of two 16-bit floats, and one paired operation corrects their value.

`pairs` is [rows, columns / 2]: uint8 for 4-bit codes, and uint16 for 8-bit codes. The even column is the low half.
Scales and zeros are [rows, groups], for equal runs of the columns. Every result is [rows, columns], of type `kind`.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

# The halves of $2 & $3 | $4. From plain operators LLVM makes four instructions of this one.
_MASK_PAIR = tl.constexpr("{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xea; mov.b32 {$0, $1}, pair; }")
_BOTH = tl.constexpr(0x10001)


@triton.jit
def _halves(words: tl.tensor, MASK: tl.constexpr, more: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """words & MASK | more, where MASK is for one half of a word, as twice as many columns of `half`."""
    mask = tl.full(words.shape, MASK * _BOTH, tl.uint32)
    low, high = tl.inline_asm_elementwise(
        _MASK_PAIR, "=h,=h,r,r,r", [words, mask, more], (tl.float16, tl.float16), is_pure=True, pack=1
    )
    return tl.interleave(low.to(half, bitcast=True), high.to(half, bitcast=True))


@triton.jit
def _spread(pairs: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A code in the low bits of each half of a word, with stray bits above it."""
    words = pairs.to(tl.uint32)
    return words * 0x1001 if BITS == 4 else words | words << 8


@triton.jit
def _from_bits(bits: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return bits.to(tl.uint16).to(half, bitcast=True)


@triton.jit
def _by_group(values: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Gives each column of `values` its group's number."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    GROUPS: tl.constexpr = groups.shape[1]
    return groups[:, :, None].broadcast_to(ROWS, GROUPS, COLUMNS // GROUPS).reshape(ROWS, COLUMNS)


@triton.jit
def widen_e4m3(pairs: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Exact. In a wider float's lowest exponents, a code is off by one power of two, whether it is normal or not."""
    words = _spread(pairs, 8)
    if kind == tl.bfloat16:
        numbers = _halves(words << 8, 0x8000, words << 4 & 0x07F0 * _BOTH, kind) * tl.full([1, 1], 2.0**120, kind)
    else:
        numbers = _halves(words << 8, 0x8000, words << 7 & 0x3F80 * _BOTH, tl.float16) * 256
    return numbers.to(kind)


@triton.jit
def widen_e2m1(pairs: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Exact, in the same way as `widen_e4m3`."""
    words = _spread(pairs, 4) & 15 * _BOTH
    if kind == tl.bfloat16:
        # One multiplication makes both copies of a code: that for its magnitude, and that for its sign.
        numbers = _halves(words * 0x1040, 0x81C0, tl.zeros_like(words), kind) * tl.full([1, 1], 2.0**126, kind)
    else:
        numbers = _halves(words << 12, 0x8000, words << 9 & 0x0E00 * _BOTH, tl.float16) * 16384
    return numbers.to(kind)


@triton.jit
def widen_mxfp4(pairs: tl.tensor, exponents: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Exact wherever `kind` has the range. The scales are bytes, as `Codes` holds them."""
    if kind == tl.bfloat16:
        scales = _from_bits(exponents.to(tl.uint16) << 7, kind)
    else:
        scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(kind)
    numbers = widen_e2m1(pairs, kind)
    return numbers * _by_group(numbers, scales)


@triton.jit
def widen_nvfp4(pairs: tl.tensor, scales: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Exact: a code times its E4M3 scale has six significant bits, and is at most 2,688. The scales are bytes."""
    codes = scales.to(tl.uint16)
    if kind == tl.bfloat16:
        factors = _from_bits(codes >> 7 << 15 | (codes & 127) << 4, kind) * tl.full([1, 1], 2.0**120, kind)
    else:
        factors = (_from_bits(codes >> 7 << 15 | (codes & 127) << 7, tl.float16) * 256).to(kind)
    numbers = widen_e2m1(pairs, kind)
    return numbers * _by_group(numbers, factors)


@triton.jit
def widen_integers(
    pairs: tl.tensor, zeros: tl.tensor, scales: tl.tensor, BITS: tl.constexpr, kind: tl.constexpr
) -> tl.tensor:
    """(code - zero) * scale, rounded once. The scales are float16. With no zeros, each is 2 ** (BITS - 1)."""
    half: tl.constexpr = tl.bfloat16 if kind == tl.bfloat16 and BITS == 4 else tl.float16
    # 128 or 1024, whose last place is worth one. With a code in its low bits, it is larger by that code.
    MAGIC: tl.constexpr = 0x4300 if half == tl.bfloat16 else 0x6400
    words = _spread(pairs, BITS)
    levels = _halves(words, (1 << BITS) - 1, tl.full(words.shape, MAGIC * _BOTH, tl.uint32), half)
    if zeros is None:
        levels -= tl.full([1, 1], (128.0 if half == tl.bfloat16 else 1024.0) + (1 << (BITS - 1)), half)
    else:
        levels -= _by_group(levels, _from_bits(zeros.to(tl.uint16) | MAGIC, half))
    if half == tl.bfloat16:
        # bfloat16 lacks a scale's last three bits. Their product with a level is exact, so only the sum rounds.
        most = scales.to(tl.float32).to(half)
        rest = (scales.to(tl.float32) - most.to(tl.float32)).to(half)
        numbers = tl.fma(levels, _by_group(levels, most), levels * _by_group(levels, rest))
    else:
        wide: tl.constexpr = tl.float16 if kind == tl.float16 else tl.float32
        numbers = (levels.to(wide) * _by_group(levels, scales.to(wide))).to(kind)
    return numbers
