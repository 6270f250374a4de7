// The packed layout of a [rows, columns] matrix: panels, as in element.h, padded with zeros to whole panels and whole
// steps. A product reads each panel once, front to back.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

// Strides are in elements. Limited by the page faults of its output.
template <class Element>
void pack(Pool& pool, const Element* matrix, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride,
          Element* packed) {
  const int64_t panel_size = ceil_div(columns, 2) * kStep;
  for_each_row(pool, ceil_div(rows, kPanelRows), panel_size, [&](int64_t panel) {
    const Element* from = matrix + panel * kPanelRows * row_stride;
    Element* const to = packed + panel * panel_size;
    const int64_t present = std::min<int64_t>(kPanelRows, rows - panel * kPanelRows);
    const bool is_whole = present == kPanelRows && columns % 2 == 0;
    if (is_whole && column_stride == 1) {
      for (int64_t k = 0; k < columns; k += 2) {
        PHALANX_UNROLL for (int i = 0; i < kPanelRows; ++i) {
          put_row(from + i * row_stride + k, 2, to + k * kPanelRows, i);
        }
      }
      return;
    }
    if (!is_whole) std::fill_n(to, panel_size, Element{});
    for (int64_t k = 0; k < columns; ++k, from += column_stride) {
      for (int i = 0; i < present; ++i) to[place<Element>(i, k)] = from[i * row_stride];
    }
  });
}

// out[t] is row token_ids[t] - first_id, or zeros if there is none. Limited by memory: a row costs its whole panel.
template <class Element>
void embed(Pool& pool, const int32_t* token_ids, int64_t tokens, const Element* packed, int64_t rows, int64_t columns,
           int64_t first_id, float* out) {
  for_each_row(pool, tokens, columns * kPanelRows, [&](int64_t t) {
    const int64_t row = token_ids[t] - first_id;
    float* to = out + t * columns;
    if (row < 0 || row >= rows) return void(std::memset(to, 0, columns * sizeof(float)));
    const Element* panel = packed + row / kPanelRows * ceil_div(columns, 2) * kStep;
    for (int64_t k = 0; k < columns; ++k) {
      to[k] = widen(panel + k / 2 * kStep, k % 2, row % kPanelRows / kLanes)[row % kLanes];
    }
  });
}

}  // namespace
}  // namespace phalanx
