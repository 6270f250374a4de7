// out [count, width] = x[rows]. Limited by cache bandwidth.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

void take_rows(Pool& pool, const float* x, const int32_t* rows, int64_t count, int64_t width, float* out) {
  for_each_row(pool, count, width, [&](int64_t r) {
    std::memcpy(out + r * width, x + rows[r] * width, width * sizeof(float));
  });
}

}  // namespace
}  // namespace phalanx
