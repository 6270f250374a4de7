// The packed layout of a [rows, columns] matrix: [panels][columns][kStrip], where a panel is kStrip rows and the last
// is padded with zeros. A product reads it once, front to back.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

// Strides are in elements. Limited by the page faults of its output.
template <class Element>
void pack(Pool& pool, const Element* matrix, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride,
          Element* packed) {
  for_each_row(pool, ceil_div(rows, kStrip), columns * kStrip, [&](int64_t panel) {
    const Element* from = matrix + panel * kStrip * row_stride;
    Element* strip = packed + panel * columns * kStrip;
    const int64_t present = rows - panel * kStrip;
    for (int64_t k = 0; k < columns; ++k, from += column_stride, strip += kStrip) {
      if (present >= kStrip) {
        PHALANX_UNROLL for (int i = 0; i < kStrip; ++i) strip[place<Element>(i)] = from[i * row_stride];
      } else {
        for (int i = 0; i < kStrip; ++i) strip[place<Element>(i)] = i < present ? from[i * row_stride] : Element{};
      }
    }
  });
}

// out[t] is row token_ids[t] - first_id, or zeros if there is none. Limited by memory: a row costs its whole panel.
template <class Element>
void embed(Pool& pool, const int32_t* token_ids, int64_t tokens, const Element* packed, int64_t rows, int64_t columns,
           int64_t first_id, float* out) {
  for_each_row(pool, tokens, columns * kStrip, [&](int64_t t) {
    const int64_t row = token_ids[t] - first_id;
    float* to = out + t * columns;
    if (row < 0 || row >= rows) return void(std::memset(to, 0, columns * sizeof(float)));
    const Element* panel = packed + row / kStrip * columns * kStrip;
    for (int64_t k = 0; k < columns; ++k) {
      const Strip wide = widen(panel + k * kStrip);
      to[k] = (row % kStrip < kLanes ? wide.low : wide.high)[row % kLanes];
    }
  });
}

}  // namespace
}  // namespace phalanx
