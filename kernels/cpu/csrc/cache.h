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

}  // namespace
}  // namespace phalanx
