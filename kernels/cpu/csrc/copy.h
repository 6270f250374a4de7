// Copies between the caches of all layers, laid out as in cache.h, and rows [kv_heads, tokens, layers, 2, head_size]
// in which a token's key and value are each contiguous. `caches` is [layers, 2] addresses, of which the first is used.
// No arithmetic. Limited by the scattered reads and writes of the cache.
#pragma once

#include "cache.h"

namespace phalanx {
namespace {

template <class Element>
void copy_out(Pool& pool, const int64_t* caches, int64_t layers, int64_t kv_heads, int64_t head_size,
              int64_t block_stride, const int32_t* slots, int64_t tokens, Element* rows) {
  for_each_row(pool, kv_heads * layers, 2 * tokens * head_size, [&](int64_t part) {
    const int64_t head = part / layers, layer = part % layers;
    const Cache<Element> cache{reinterpret_cast<Element*>(caches[2 * layer]), kv_heads, head_size, block_stride};
    for (int64_t t = 0; t < tokens; ++t) {
      Element* key = rows + ((head * tokens + t) * layers + layer) * 2 * head_size;
      if constexpr (std::is_same_v<Element, BFloat16>) {
        if (is_whole_block(cache, slots, t, tokens)) {
          get_block(cache, slots[t] / kBlock, head, key, layers * 2 * head_size);
          t += kBlock - 1;
          continue;
        }
      }
      if (t + 1 < tokens) {
        cache.prefetch(slots[t + 1] / kBlock, head, slots[t + 1] % kBlock, slots[t + 1] / kBlock != slots[t] / kBlock);
      }
      cache.get(slots[t] / kBlock, head, slots[t] % kBlock, key, key + head_size);
    }
  });
}

// The rows are those of whole blocks.
template <class Element>
void copy_in(Pool& pool, const int64_t* caches, int64_t layers, int64_t kv_heads, int64_t head_size,
             int64_t block_stride, const int32_t* blocks, int64_t count, const Element* rows) {
  const int64_t row = layers * 2 * head_size;
  for_each_row(pool, kv_heads * count * layers, 2 * kBlock * head_size, [&](int64_t part) {
    const int64_t head = part / layers / count, block = blocks[part / layers % count], layer = part % layers;
    const Cache<Element> cache{reinterpret_cast<Element*>(caches[2 * layer]), kv_heads, head_size, block_stride};
    const Element* key = rows + part / layers * kBlock * row + layer * 2 * head_size;
    if constexpr (std::is_same_v<Element, BFloat16>) {
      if (head_size % kStep == 0) return put_block(cache, block, head, key, row);
    }
    for (int64_t offset = 0; offset < kBlock; ++offset, key += row) {
      cache.put(block, head, offset, key, key + head_size);
    }
  });
}

}  // namespace
}  // namespace phalanx
