// Copies between the caches of all layers, laid out as in cache.h, and rows [kv_heads, tokens, layers, 2, head_size]
// in which a token's key and value are each contiguous. `caches` is [layers, 2] addresses, of which the first is used.
// No arithmetic. Limited by the keys, whose elements are a strip apart.
#pragma once

#include "cache.h"

namespace phalanx {
namespace {

template <class Element>
void copy_out(Pool& pool, const int64_t* caches, int64_t layers, int64_t kv_heads, int64_t head_size,
              const int32_t* slots, int64_t tokens, Element* rows) {
  for_each_row(pool, kv_heads * layers, 2 * tokens * head_size, [&](int64_t part) {
    const int64_t head = part / layers, layer = part % layers;
    const Cache<Element> cache{reinterpret_cast<Element*>(caches[2 * layer]), kv_heads, head_size};
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t block = slots[t] / kBlock, offset = slots[t] % kBlock;
      Element *key = rows + ((head * tokens + t) * layers + layer) * 2 * head_size, *value = key + head_size;
      const Element* lane = cache.keys(block, head, offset) + place<Element>(offset % kStrip);
      for (int64_t d = 0; d < head_size; ++d) key[d] = lane[d * kStrip];
      const Element* strip = cache.values(block, head, offset);
      int64_t d = 0;
      for (; d + kStrip <= head_size; d += kStrip, strip += kBlock * kStrip) {
        PHALANX_UNROLL for (int i = 0; i < kStrip; ++i) value[d + i] = strip[place<Element>(i)];
      }
      for (int i = 0; d + i < head_size; ++i) value[d + i] = strip[place<Element>(i)];
    }
  });
}

// The rows are those of whole blocks.
template <class Element>
void copy_in(Pool& pool, const int64_t* caches, int64_t layers, int64_t kv_heads, int64_t head_size,
             const int32_t* blocks, int64_t count, const Element* rows) {
  const int64_t row = layers * 2 * head_size;
  for_each_row(pool, kv_heads * count * layers, 2 * kBlock * head_size, [&](int64_t part) {
    const int64_t head = part / layers / count, block = blocks[part / layers % count], layer = part % layers;
    const Cache<Element> cache{reinterpret_cast<Element*>(caches[2 * layer]), kv_heads, head_size};
    const Element* first = rows + part / layers * kBlock * row + layer * 2 * head_size;
    for (int64_t offset = 0; offset < kBlock; offset += kStrip) {
      Element* panel = cache.keys(block, head, offset);
      const Element* keys = first + offset * row;
      for (int64_t d = 0; d < head_size; ++d, panel += kStrip) {
        PHALANX_UNROLL for (int i = 0; i < kStrip; ++i) panel[place<Element>(i)] = keys[i * row + d];
      }
    }
    for (int64_t offset = 0; offset < kBlock; ++offset) {
      const Element* value = first + offset * row + head_size;
      Element* strip = cache.values(block, head, offset);
      int64_t d = 0;
      for (; d + kStrip <= head_size; d += kStrip, strip += kBlock * kStrip) {
        PHALANX_UNROLL for (int i = 0; i < kStrip; ++i) strip[place<Element>(i)] = value[d + i];
      }
      // Zeros in the padding, as rope_store leaves it.
      for (; d < cache.padded_size; d += kStrip, strip += kBlock * kStrip) {
        for (int i = 0; i < kStrip; ++i) strip[place<Element>(i)] = d + i < head_size ? value[d + i] : Element{};
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
