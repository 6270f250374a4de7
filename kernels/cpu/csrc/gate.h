// out [tokens, width] = silu(x[:, :width]) * x[:, width:]. No sums. Limited by the exponential.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

void silu_gate(Pool& pool, const float* x, int64_t tokens, int64_t width, float* out) {
  for_each_row(pool, tokens, 2 * width, [&](int64_t t) {
    const float* row = x + t * 2 * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = load(row + i, width - i), up = load(row + width + i, width - i);
      // Written in e^-|gate|, which cannot overflow.
      const Vec small = exp_nonpositive(Vec(Bits(gate) | 0x80000000u));
      const Vec sigmoid = (gate < 0.f ? small : splat(1)) / (1.f + small);
      store(out + t * width + i, gate * sigmoid * up, width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
