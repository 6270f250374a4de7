// What kernels use beside the operations of their instruction set, which sets/lanes.h lists. Nothing here depends on
// where in a vector a value sits, except the order of sum_lanes.
#pragma once

#include "sets/lanes.h"

namespace phalanx {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Hides a pointer or an offset. GCC would otherwise keep what it has read for later, and spill to make room for it.
// Small changes to a loop that uses this can cost a quarter of a prefill's speed, so measure each.
template <class T>
PHALANX_INLINE void conceal(T& value) {
  asm volatile("" : "+r"(value));
}

constexpr int kLineFloats = kCacheLine / sizeof(float);

// Takes a line from the core that last used it, which a store would otherwise wait for.
PHALANX_INLINE void prefetch_to_write(const void* line) {
#if defined(__x86_64__) && PHALANX_LANES > 8
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

PHALANX_INLINE Vec load(const float* from) { return read<Vec>(from); }
PHALANX_INLINE void store(float* to, Vec v) {
  using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// For the end of a row, where `count` may be less than a vector.
PHALANX_INLINE Vec load(const float* from, int64_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : filler;
  return load(lanes);
}

PHALANX_INLINE void store(float* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Combines a vector's halves until one lane is left.
template <class Vector, class Combine>
PHALANX_INLINE auto fold(Vector v, const Combine& combine) {
  using Lane = std::decay_t<decltype(v[0])>;
  if constexpr (sizeof v == 16) {
    return Lane(combine(combine(v[0], v[2]), combine(v[1], v[3])));
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof v / 2)));
    return fold(combine(read<Half>(&v), read<Half>(reinterpret_cast<const char*>(&v) + sizeof(Half))), combine);
  }
}

template <class Vector>
PHALANX_INLINE auto sum_lanes(Vector v) {
  return fold(v, [](auto a, auto b) __attribute__((always_inline)) { return a + b; });
}

// No lane may be NaN.
PHALANX_INLINE float largest_lane(Vec v) {
  return fold(v, [](auto a, auto b) __attribute__((always_inline)) { return a > b ? a : b; });
}

// e^x for x <= 0, to a few units in the last place. Exactly 1 at 0 and exactly 0 below -87; NaN stays NaN.
PHALANX_INLINE Vec exp_nonpositive(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n and leaves it in the low bits, here with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // r = x - n ln 2, with ln 2 in two parts so that the first product is exact.
  const Vec r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0x1.62e4p-1f), x));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Vec series = splat(1.f / 720);
  PHALANX_UNROLL for (int i = 0; i < 6; ++i) series = multiply_add(series, r, splat(kTaylor[i]));
  return Vec(Mask(series * Vec(Bits(rounded) << 23)) & ~(x < -87.f));
}

// Calls body(row) for each row, in chunks that are worth handing to another thread.
template <class Body>
void for_each_row(Pool& pool, int64_t rows, int64_t width, const Body& body) {
  const int64_t chunks = ceil_div(rows, ceil_div(8192, std::max<int64_t>(width, 1)));
  // Even ones: 16 rows are 8 + 8, and not 15 + 1.
  const int64_t chunk_rows = ceil_div(rows, std::max<int64_t>(chunks, 1));
  pool.for_each(chunks, [&](int64_t chunk) {
    for (int64_t row = chunk * chunk_rows; row < std::min(rows, (chunk + 1) * chunk_rows); ++row) body(row);
  });
}

}  // namespace
}  // namespace phalanx
