// The vector type that kernels are written over. Nothing here depends on where in a vector a value sits, except the
// order of sum_lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernel.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PHALANX_INLINE inline __attribute__((always_inline))
#define PHALANX_UNROLL _Pragma("GCC unroll 16")

namespace phalanx {
namespace {

#ifdef PHALANX_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To>
PHALANX_INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

PHALANX_INLINE Vec load(const float* from) { return read<Vec>(from); }
PHALANX_INLINE void store(float* to, Vec v) {
  using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

#ifdef PHALANX_AVX2
PHALANX_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
PHALANX_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
PHALANX_INLINE unsigned lanes_set(Mask mask) { return _mm256_movemask_ps(Vec(mask)); }
#else
PHALANX_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
#if defined(__aarch64__)
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
// b if either is NaN.
PHALANX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
// Bit i is lane i.
PHALANX_INLINE unsigned lanes_set(Mask mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }
#endif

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

PHALANX_INLINE float sum_lanes(Vec v) {
  float sum = v[0];
  PHALANX_UNROLL for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

PHALANX_INLINE float largest_lane(Vec v) {
  float largest = v[0];
  PHALANX_UNROLL for (int i = 1; i < kLanes; ++i) largest = v[i] > largest ? v[i] : largest;
  return largest;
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
  const int64_t chunk_rows = ceil_div(8192, std::max<int64_t>(width, 1));
  pool.for_each(ceil_div(rows, chunk_rows), [&](int64_t chunk) {
    for (int64_t row = chunk * chunk_rows; row < std::min(rows, (chunk + 1) * chunk_rows); ++row) body(row);
  });
}

}  // namespace
}  // namespace phalanx
