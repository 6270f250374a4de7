// The activation functions, to out [tokens, width]. No sums. Limited by the exponential.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

// Written in e^-|x|, which cannot overflow.
PHALANX_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_nonpositive(Vec(Bits(x) | 0x80000000u));
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

// silu(x[:, :width]) * x[:, width:]
void silu_gate(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  for_each_row(pool, tokens, 2 * width, [&](int64_t t) {
    const float* row = x + t * 2 * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = load(row + i, width - i), up = load(row + width + i, width - i);
      store(out + t * width + i, gate * sigmoid(gate) * up, width - i);
    }
  });
}

// The tanh approximation, in which (1 + tanh(u)) / 2 is sigmoid(2u).
void gelu(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec v = load(x + t * width + i, width - i);
      store(out + t * width + i, v * sigmoid(v * (kSlope + kSlope * 0.044715f * v * v)), width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
