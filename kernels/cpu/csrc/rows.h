// Copies and sums of whole rows. Limited by cache bandwidth.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

// total [tokens, width] += x
void add(Pool& pool, const float* x, int64_t tokens, int64_t width, float* total) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t i = t * width; i < (t + 1) * width; ++i) total[i] += x[i];
  });
}

void join_columns(Pool& pool, const float* left, const float* right, int64_t tokens, int64_t left_width,
                  int64_t right_width, float* out) {
  const int64_t width = left_width + right_width;
  for_each_row(pool, tokens, width, [&](int64_t t) {
    std::copy_n(left + t * left_width, left_width, out + t * width);
    std::copy_n(right + t * right_width, right_width, out + t * width + left_width);
  });
}

// out [count, width] = x[rows]
void take_rows(Pool& pool, const float* x, const int32_t* rows, int64_t count, int64_t width, float* out) {
  for_each_row(pool, count, width, [&](int64_t r) {
    std::memcpy(out + r * width, x + rows[r] * width, width * sizeof(float));
  });
}

}  // namespace
}  // namespace phalanx
