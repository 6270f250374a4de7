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

// log(1 + e^x), as max(x, 0) + log(1 + y) with y = e^-|x|. That logarithm is 2 atanh(y / (2 + y)), whose series is
// short. libm's would differ between the machines of a group.
PHALANX_INLINE Vec softplus(Vec x) {
  const Vec small = exp_nonpositive(Vec(Bits(x) | 0x80000000u)), z = small / (2.f + small);
  Vec series = splat(2.f / 15);
  PHALANX_UNROLL for (int n = 13; n > 0; n -= 2) series = multiply_add(series, z * z, splat(2.f / n));
  return multiply_add(series, z, larger(Vec{}, x));
}

// cap * tanh(x / cap), in which tanh(u) is 2 sigmoid(2u) - 1.
PHALANX_INLINE Vec capped(Vec x, float cap) {
  return multiply_add(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap));
}

// By the tanh approximation, in which (1 + tanh(u)) / 2 is sigmoid(2u).
PHALANX_INLINE Vec gelu_of(Vec v) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  return v * sigmoid(v * (kSlope + kSlope * 0.044715f * v * v));
}

// x times the normal distribution's integral up to x. The tail beyond |x| is formula 7.1.26 of Abramowitz and Stegun,
// which is right to 1e-7.
PHALANX_INLINE Vec exact_gelu_of(Vec v) {
  constexpr float kSeries[] = {-1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2, 0.254829592f / 2};
  const Vec size = Vec(Bits(v) & 0x7FFFFFFF), t = 1.f / multiply_add(size, splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f / 2);
  PHALANX_UNROLL for (int i = 0; i < 4; ++i) series = multiply_add(series, t, splat(kSeries[i]));
  const Vec tail = series * t * exp_nonpositive(v * v * -0.5f);
  return v * (v < 0.f ? tail : 1.f - tail);
}

// combine(x[:, :width], x[:, width:])
template <class Combine>
void gate_rows(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out, const Combine& combine) {
  for_each_row(pool, tokens, 2 * width, [&](int64_t t) {
    const float* row = x + t * 2 * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      store(out + t * width + i, combine(load(row + i, width - i), load(row + width + i, width - i)), width - i);
    }
  });
}

void silu_gate(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  gate_rows(pool, x, tokens, width, out, [](Vec gate, Vec up) { return gate * sigmoid(gate) * up; });
}

void gelu_gate(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  gate_rows(pool, x, tokens, width, out, [](Vec gate, Vec up) { return gelu_of(gate) * up; });
}

void clamped_gate(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out, float slope, float limit) {
  gate_rows(pool, x, tokens, width, out, [=](Vec gate, Vec up) {
    gate = -larger(splat(-limit), -gate);
    up = larger(splat(-limit), -larger(splat(-limit), -up));
    return gate * sigmoid(gate * slope) * (up + 1.f);
  });
}

void gelu(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store(out + t * width + i, gelu_of(load(x + t * width + i, width - i)), width - i);
    }
  });
}

void exact_gelu(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store(out + t * width + i, exact_gelu_of(load(x + t * width + i, width - i)), width - i);
    }
  });
}

void squared_relu(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec positive = larger(Vec{}, load(x + t * width + i, width - i));
      store(out + t * width + i, positive * positive, width - i);
    }
  });
}

// x *= sigmoid(gate)
void sigmoid_gate(Pool& pool, const float* gate, int64_t tokens, int64_t width, float* x) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = t * width, left = width; left > 0; i += kLanes, left -= kLanes) {
      store(x + i, load(x + i, left) * sigmoid(load(gate + i, left)), left);
    }
  });
}

// In place.
void scale(Pool& pool, float* x, int64_t tokens, int64_t width, float factor, float cap) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec product = load(x + t * width + i, width - i) * factor;
      store(x + t * width + i, cap ? capped(product, cap) : product, width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
