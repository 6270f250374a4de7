// The types that an instruction set's operations are written over. Each set defines:
//
//   kTileRows, kTilePanels    the largest tile of a product that its registers hold (tile.h)
//   kAttentionPanels          likewise, for up to six rows
//   splat(x)                  x in every lane
//   multiply_add(a, b, c)     a * b + c, rounded in the same way wherever it is used
//   accumulate(sum, a, b)     sum = multiply_add(a, b, sum), in a tile
//   larger(a, b)              b if either is NaN
//   lanes_set(mask)           bit i is lane i
//   widen(from)               kLanes Float16 values
//   narrow(v, to)             to kLanes Float16 values, rounding to nearest and ties to even
//   sign_extend(from)         kLanes bytes, to Halves
//
// With PHALANX_PAIR_DOTS it also has dot_pairs(sum, a, b) for words of two bfloat16, and pair_up(a, b), which makes
// such words of a's lanes and then b's. With PHALANX_BYTE_DOTS it has dot_bytes(sum, codes, digits) for words of four
// bytes. Digits are signed, and codes are if kSignedCodes says so. With 16 lanes it has look_up(table, indices), which
// reads four bits of each index.
//
// With PHALANX_BYTE_SHUFFLES it holds bfloat16 weights as in compact.h, and has:
//
//   repeat<N>(from)                 N bytes, over and over
//   shuffle(table, indices)         each byte's entry in a repeated table of 16
//   low_bytes(a, b)                 the low byte of each 16 bits, in an order of the set's own
//   interleave(low, high, words)    puts bytes that are in that order together again
//   top_bits(bytes)                 bit i is the top bit of byte i
//
// PHALANX_BYTE_EXPAND says that it also has AVX-512's VBMI and VBMI2.
#pragma once

#define PHALANX_INLINE inline __attribute__((always_inline))
#define PHALANX_LAMBDA __attribute__((always_inline))
#define PHALANX_UNROLL _Pragma("GCC unroll 32")

namespace phalanx {
namespace {

constexpr int kLanes = PHALANX_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// E4M3.
struct Float8 {
  uint8_t bits;
};

template <class To>
PHALANX_INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class From>
PHALANX_INLINE void write(void* to, From from) {
  std::memcpy(to, &from, sizeof from);
}

}  // namespace
}  // namespace phalanx
