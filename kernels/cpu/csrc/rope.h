// Rotates the queries and keys of qkv [tokens, heads + 2 * kv_heads, head_size] in place, and stores keys and values
// at their slots, laid out as in cache.h. No sums. Limited by the scattered writes to the cache.
#pragma once

#include "cache.h"

namespace phalanx {
namespace {

inline void rotate(float* head, const float* cos_sin, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    const Vec first = load(head + i, left), second = load(head + half + i, left);
    store(head + i, first * cos - second * sin, left);
    store(head + half + i, second * cos + first * sin, left);
  }
}

// Rotates the last `rotated` elements of each head of x [tokens, heads, head_size], and stores nothing.
void rotate_ends(Pool& pool, float* x, int64_t tokens, int64_t heads, int64_t head_size, const float* cos_sin,
                 int64_t rotated, const int32_t* positions) {
  for_each_row(pool, tokens, heads * rotated, [&](int64_t t) {
    for (int64_t h = t * heads; h < (t + 1) * heads; ++h) {
      rotate(x + (h + 1) * head_size - rotated, cos_sin + positions[t] * rotated, rotated / 2);
    }
  });
}

template <class Element>
void rope_store(Pool& pool, float* qkv, int64_t tokens, int64_t heads, const float* cos_sin, const int32_t* positions,
                const int32_t* slots, Element* cache_data, int64_t kv_heads, int64_t head_size, int64_t block_stride,
                float key_scale, float value_scale) {
  const Cache<Element> cache{cache_data, kv_heads, head_size, block_stride};
  const int64_t width = (heads + 2 * kv_heads) * head_size;
  for_each_row(pool, tokens, width, [&](int64_t t) {
    float* row = qkv + t * width;
    const bool is_new_block = t == 0 || slots[t] / kBlock != slots[t - 1] / kBlock;
    for (int64_t g = 0; g < kv_heads; ++g) cache.prefetch(slots[t] / kBlock, g, slots[t] % kBlock, is_new_block);
    for (int64_t h = 0; h < heads + kv_heads; ++h) {
      rotate(row + h * head_size, cos_sin + positions[t] * head_size, head_size / 2);
    }
    const int64_t padded_size = cache.padded_size;
    Element* const key = static_cast<Element*>(__builtin_alloca(2 * padded_size * sizeof(Element)));
    for (int64_t g = 0; g < kv_heads; ++g) {
      const float* const from = row + (heads + g) * head_size;
      for (int64_t d = 0; d < head_size; d += kLanes) {
        to_cache(load(from + d, head_size - d), key_scale, key + d);
        to_cache(load(from + kv_heads * head_size + d, head_size - d), value_scale, key + padded_size + d);
      }
      cache.put(slots[t] / kBlock, g, slots[t] % kBlock, key, key + padded_size);
    }
  });
}

}  // namespace
}  // namespace phalanx
