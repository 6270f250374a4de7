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
      if (t + 1 < tokens) {
        cache.prefetch(slots[t + 1] / kBlock, head, slots[t + 1] % kBlock, slots[t + 1] / kBlock != slots[t] / kBlock);
      }
      Element* key = rows + ((head * tokens + t) * layers + layer) * 2 * head_size;
      cache.get(slots[t] / kBlock, head, slots[t] % kBlock, key, key + head_size);
    }
  });
}

// Transposes 16 x 16 words by four perfect shuffles, which compilers turn into vector code on every instruction set.
PHALANX_INLINE void transpose(uint32_t (&words)[kBlock * kBlock]) {
  constexpr int kHalf = kBlock * kBlock / 2;
  uint32_t other[2 * kHalf];
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < kHalf; ++i) other[2 * i] = words[i], other[2 * i + 1] = words[kHalf + i];
    for (int i = 0; i < kHalf; ++i) words[2 * i] = other[i], words[2 * i + 1] = other[kHalf + i];
  }
}

// Cache::put for all of a block's tokens, whose rows are `row` apart. It writes whole cache lines where put writes
// single elements, and a restore is most of a pause. The head size is a multiple of kStep.
inline void put_block(const Cache<BFloat16>& cache, int64_t block, int64_t head, const BFloat16* key, int64_t row) {
  BFloat16 *keys = cache.keys(block, head), *values = cache.values(block, head);
  for (int64_t d = 0; d < cache.head_size; d += kStep) {
    uint32_t words[kBlock * kBlock];
    for (int token = 0; token < kBlock; ++token) __builtin_memcpy(words + token * kBlock, key + token * row + d, 64);
    transpose(words);
    __builtin_memcpy(keys + d * kBlock, words, sizeof words);
  }
  for (int64_t d = 0; d < cache.head_size; d += kPanelRows) {
    const BFloat16* value = key + cache.head_size + d;
    for (int token = 0; token < kBlock; token += 2, value += 2 * row, values += kStep) {
      for (int i = 0; i < kPanelRows; i += kLanes) {
        const Bits even = __builtin_convertvector(read<Halves>(value + i), Bits);
        write(values + 2 * i, even | __builtin_convertvector(read<Halves>(value + row + i), Bits) << 16);
      }
    }
  }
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
