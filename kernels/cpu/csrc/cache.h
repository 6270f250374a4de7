// The layout of a layer's KV cache: [blocks][kv_heads][keys, values][kBlock * padded head size].
// Blocks are `block_stride` elements apart, which may leave a gap.
//
// Both halves are panels, as in element.h. The keys are one, with a row for each token. The values are one for each 16
// elements of the head, with a column for each token. So neither product in attention sums across lanes, and each uses
// all of a cache line at once.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

constexpr int64_t kBlock = PHALANX_BLOCK_SIZE;
static_assert(kBlock == kPanelRows, "A block's keys are one panel.");
constexpr int64_t kValuePanel = kBlock * kPanelRows;

template <class Element>
struct Cache {
  Element* data;
  int64_t kv_heads, head_size, block_stride;
  int64_t padded_size = ceil_div(head_size, kPanelRows) * kPanelRows;  // as sizes.py pads it

  Element* keys(int64_t block, int64_t head) const {
    return data + block * block_stride + head * 2 * kBlock * padded_size;
  }
  Element* values(int64_t block, int64_t head) const { return keys(block, head) + kBlock * padded_size; }

  // Asks for a token's lines all at once. Its key is spread over the block's keys, so those serve every token.
  void prefetch(int64_t block, int64_t head, int64_t offset, bool with_keys) const {
    const Element *key = keys(block, head), *value = values(block, head) + place<Element>(0, offset);
    constexpr int64_t kLine = kCacheLine / sizeof(Element);
    for (int64_t i = 0; with_keys && i < kBlock * padded_size; i += kLine) __builtin_prefetch(key + i);
    for (int64_t i = 0; i < kBlock * padded_size; i += kValuePanel) __builtin_prefetch(value + i);
  }

  // Stores the key and value of the token at `offset` in a block, with zeros in the value's padding. Another thread
  // may be storing the token that shares its words.
  void put(int64_t block, int64_t head, int64_t offset, const Element* key, const Element* value) const {
    put_row(key, head_size, keys(block, head), offset);
    Element* to = values(block, head) + place<Element>(0, offset);
    int64_t d = 0;
    for (; d + kPanelRows <= head_size; d += kPanelRows, to += kValuePanel) {
      PHALANX_UNROLL for (int i = 0; i < kPanelRows; ++i) to[place<Element>(i, 0)] = value[d + i];
    }
    for (int i = 0; d + i < padded_size; ++i) to[place<Element>(i, 0)] = d + i < head_size ? value[d + i] : Element{};
  }

  void get(int64_t block, int64_t head, int64_t offset, Element* key, Element* value) const {
    get_row(keys(block, head), offset, head_size, key);
    const Element* from = values(block, head) + place<Element>(0, offset);
    int64_t d = 0;
    for (; d + kPanelRows <= head_size; d += kPanelRows, from += kValuePanel) {
      PHALANX_UNROLL for (int i = 0; i < kPanelRows; ++i) value[d + i] = from[place<Element>(i, 0)];
    }
    for (int i = 0; d + i < head_size; ++i) value[d + i] = from[place<Element>(i, 0)];
  }
};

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
// single elements. The head size is a multiple of kStep.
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

// The reverse of put_block.
inline void get_block(const Cache<BFloat16>& cache, int64_t block, int64_t head, BFloat16* key, int64_t row) {
  const BFloat16 *keys = cache.keys(block, head), *values = cache.values(block, head);
  for (int64_t d = 0; d < cache.head_size; d += kStep) {
    uint32_t words[kBlock * kBlock];
    __builtin_memcpy(words, keys + d * kBlock, sizeof words);
    transpose(words);
    for (int token = 0; token < kBlock; ++token) __builtin_memcpy(key + token * row + d, words + token * kBlock, 64);
  }
  for (int64_t d = 0; d < cache.head_size; d += kPanelRows) {
    BFloat16* value = key + cache.head_size + d;
    for (int token = 0; token < kBlock; token += 2, value += 2 * row, values += kStep) {
      for (int i = 0; i < kPanelRows; i += kLanes) {
        const Bits pairs = read<Bits>(values + 2 * i);
        write(value + i, __builtin_convertvector(pairs, Halves));
        write(value + row + i, __builtin_convertvector(pairs >> 16, Halves));
      }
    }
  }
}

// Whether put_block and get_block can take the tokens from `first` on, because those are one block in order.
template <class Element>
bool is_whole_block(const Cache<Element>& cache, const int32_t* slots, int64_t first, int64_t tokens) {
  if (!std::is_same_v<Element, BFloat16> || cache.head_size % kStep) return false;
  if (first < 0 || first + kBlock > tokens || slots[first] % kBlock) return false;
  int32_t differs = 0;
  for (int i = 0; i < kBlock; ++i) differs |= (slots[first + i] - i) ^ slots[first];
  return !differs;
}

}  // namespace
}  // namespace phalanx
