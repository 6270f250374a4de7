// The layout of a layer's KV cache: [blocks][kv_heads][keys, values][kBlock * padded head size].
//
// Both halves are panels for tile.h. Keys are [kBlock / kStrip][head size][kStrip], with a token in each lane, and
// values are [kBlock][padded head size]. So neither product in attention sums across lanes.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

constexpr int64_t kBlock = 16;  // BLOCK_SIZE in kernels/ops.py

template <class Element>
struct Cache {
  Element* data;
  int64_t kv_heads, head_size;
  int64_t padded_size = ceil_div(head_size, 16) * 16;  // as CpuOps.new_cache pads it

  // The panel that holds the key at `offset` in the block.
  Element* keys(int64_t block, int64_t head, uint64_t offset) const {
    return start(block, head) + offset / kStrip * kStrip * head_size;
  }
  Element* values(int64_t block, int64_t head, uint64_t offset) const {
    return start(block, head) + (kBlock + offset) * padded_size;
  }

 private:
  Element* start(int64_t block, int64_t head) const {
    return data + (block * kv_heads + head) * 2 * kBlock * padded_size;
  }
};

}  // namespace
}  // namespace phalanx
