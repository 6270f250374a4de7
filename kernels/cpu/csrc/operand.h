// Rows that a kernel writes for a dense product to read where they lie: in float32, or already rounded to bfloat16 if
// the product would round them.
#pragma once

#include "tile.h"

namespace phalanx {
namespace {

struct Operand {
  char* data;
  int64_t stride;      // in elements
  int64_t is_rounded;  // only with bfloat16 dot products, and in whole vectors

  PHALANX_INLINE void prefetch(int64_t index) const { prefetch_to_write(data + index * (is_rounded ? 2 : 4)); }

  // `count` is what is left of the row.
  PHALANX_INLINE void put(int64_t index, Vec v, int64_t count) const {
#ifdef PHALANX_PAIR_DOTS
    if (is_rounded) return store(reinterpret_cast<BFloat16*>(data) + index, v);
#endif
    store(reinterpret_cast<float*>(data) + index, v, count);
  }
};

}  // namespace
}  // namespace phalanx
