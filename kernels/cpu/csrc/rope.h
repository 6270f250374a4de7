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
  const int64_t padded_size = cache.padded_size;
  // Rotates a token's key, and writes that and then its value as the cache holds numbers.
  const auto prepare = [&](int64_t t, int64_t g, Element* key) {
    float* const from = qkv + t * width + (heads + g) * head_size;
    rotate(from, cos_sin + positions[t] * head_size, head_size / 2);
    for (int64_t d = 0; d < head_size; d += kLanes) {
      to_cache(load(from + d, head_size - d), key_scale, key + d);
      to_cache(load(from + kv_heads * head_size + d, head_size - d), value_scale, key + padded_size + d);
    }
  };
  for_each_row(pool, tokens, width, [&](int64_t t) {
    const int64_t block = slots[t] / kBlock, offset = slots[t] % kBlock;
    const bool is_whole = is_whole_block(cache, slots, t - offset, tokens);
    const bool is_new_block = t == 0 || block != slots[t - 1] / kBlock;
    for (int64_t g = 0; !is_whole && g < kv_heads; ++g) cache.prefetch(block, g, offset, is_new_block);
    for (int64_t i = 0; t + 1 < tokens && i < width; i += kLineFloats) prefetch_to_write(qkv + (t + 1) * width + i);
    for (int64_t h = 0; h < heads; ++h) {
      rotate(qkv + t * width + h * head_size, cos_sin + positions[t] * head_size, head_size / 2);
    }
    Element* const key = static_cast<Element*>(__builtin_alloca(kBlock * 2 * padded_size * sizeof(Element)));
    for (int64_t g = 0; !is_whole && g < kv_heads; ++g) {
      prepare(t, g, key);
      cache.put(block, g, offset, key, key + padded_size);
    }
    if constexpr (std::is_same_v<Element, BFloat16>) {
      // The tokens of a whole block share out its heads instead.
      for (int64_t g = offset; is_whole && g < kv_heads; g += kBlock) {
        for (int64_t i = 0; i < 2 * kBlock * head_size; i += kStep) prefetch_to_write(cache.keys(block, g) + i);
        for (int64_t i = 0; i < kBlock; ++i) prepare(t - offset + i, g, key + i * 2 * head_size);
        put_block(cache, block, g, key, 2 * head_size);
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
