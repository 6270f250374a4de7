// Which recurrent states a step reads and writes: StateLayout in kernels/recurrent.py.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

struct States {
  float* data;
  int64_t size;  // of one state
  int64_t sequences;
  const int32_t *query_starts, *sources, *stores;

  // Null for a sequence that starts from zeros, or a row after which nothing is stored.
  const float* source(int64_t sequence, int64_t offset) const { return at(sources[sequence], offset); }
  float* destination(int64_t row, int64_t offset) const { return at(stores[row], offset); }
  float* at(int64_t state, int64_t offset) const { return state < 0 ? nullptr : data + state * size + offset; }
};

// For a piece of a later row. Rows are pages apart, which the processor's own prefetcher does not follow.
PHALANX_INLINE void prefetch_floats(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(from + i, 0, 2);
}

}  // namespace
}  // namespace phalanx
