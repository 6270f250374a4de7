// The layout of a layer's KV cache: [blocks][kv_heads][keys, values][kBlock * padded head size].
//
// Both halves are panels for tile.h. Keys are [kBlock / kStrip][head size][kStrip], with a token in each lane, and
// values are [padded head size / kStrip][kBlock][kStrip]. So neither product in attention sums across lanes, and each
// uses all of a cache line at once.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

constexpr int64_t kBlock = PHALANX_BLOCK_SIZE;

template <class Element>
struct Cache {
  Element* data;
  int64_t kv_heads, head_size;
  int64_t padded_size = ceil_div(head_size, 16) * 16;  // as CpuOps.new_cache pads it

  // The panel that holds the key at `offset` in the block.
  Element* keys(int64_t block, int64_t head, uint64_t offset) const {
    return start(block, head) + offset / kStrip * kStrip * head_size;
  }
  // The first strip of the value at `offset` in the block. The one that starts at element d is d * kBlock further on.
  Element* values(int64_t block, int64_t head, uint64_t offset) const {
    return start(block, head) + kBlock * padded_size + offset * kStrip;
  }

 private:
  Element* start(int64_t block, int64_t head) const {
    return data + (block * kv_heads + head) * 2 * kBlock * padded_size;
  }
};

}  // namespace
}  // namespace phalanx
