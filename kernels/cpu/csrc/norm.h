// Norms of the rows of residual [tokens, width], after residual += x if there is an x, and of heads.
//
// A row is summed by lane and then across lanes. Limited by cache bandwidth.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

// row += x, if there is an x; out = row / rms(row) * weight. `out` may be `row`.
inline void rms_norm(const float* x, float* row, const float* weight, int64_t width, float eps, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load(row + i, width - i);
    if (x) store(row + i, v += load(x + i, width - i), width - i);
    squares = multiply_add(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(out + i, load(row + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

void add_norm(Pool& pool, const float* x, float* residual, const float* weight, int64_t tokens, int64_t width,
              float eps, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    rms_norm(x ? x + t * width : nullptr, residual + t * width, weight, width, eps, out + t * width);
  });
}

// In place, on the first `heads` heads of each row of qkv [tokens, width].
void norm_heads(Pool& pool, float* qkv, const float* weights, int64_t tokens, int64_t width, int64_t heads,
                int64_t head_size, float eps) {
  for_each_row(pool, tokens, heads * head_size, [&](int64_t t) {
    for (int64_t h = 0; h < heads; ++h) {
      float* head = qkv + t * width + h * head_size;
      rms_norm(nullptr, head, weights + h * head_size, head_size, eps, head);
    }
  });
}

void add_layer_norm(Pool& pool, const float* x, float* residual, const float* weight, const float* bias, int64_t tokens,
                    int64_t width, float eps, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    float* row = residual + t * width;
    Vec sums{}, squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec v = load(row + i, width - i);
      if (x) store(row + i, v += load(x + t * width + i, width - i), width - i);
      sums += v;
    }
    // A pass of its own: the mean square less the squared mean would cancel when the mean is large.
    const float mean = sum_lanes(sums) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec centred = load(row + i, width - i, mean) - mean;
      squares = multiply_add(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec normed = (load(row + i, width - i) - mean) * scale;
      const Vec result = multiply_add(normed, load(weight + i, width - i), load(bias + i, width - i));
      store(out + t * width + i, result, width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
