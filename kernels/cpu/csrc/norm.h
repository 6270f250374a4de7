// residual [tokens, width] += x, if there is an x; out = residual / rms(residual) * weight.
//
// A row's squares are summed by lane and then across lanes. Limited by cache bandwidth.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

void add_norm(Pool& pool, const float* x, float* residual, const float* weight, int64_t tokens, int64_t width,
              float eps, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    float* row = residual + t * width;
    Vec squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec v = load(row + i, width - i);
      if (x) store(row + i, v += load(x + t * width + i, width - i), width - i);
      squares = multiply_add(v, v, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      store(out + t * width + i, load(row + i, width - i) * scale * load(weight + i, width - i), width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
