// The panel, which is how weights and the cache are laid out for products: 16 rows, as one step for each two columns.
//
// A step of bfloat16 is a word for each row, which holds both its columns. That is what a dot product instruction
// takes, and without one a shift or a mask widens either column. Other types have a column at a time.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

constexpr int kPanelRows = 16, kStep = 2 * kPanelRows;
// The vectors that one column of a panel fills.
constexpr int kVectors = kPanelRows / kLanes;

// Where an element lies in its panel.
template <class Element>
constexpr int64_t place(uint64_t row, uint64_t column) {
  if (std::is_same_v<Element, BFloat16>) return column / 2 * kStep + 2 * row + column % 2;
  return column * kPanelRows + row;
}

// Vector v of a step's column 0 or 1.
PHALANX_INLINE Vec widen(const float* step, int column, int v) { return load(step + column * kPanelRows + v * kLanes); }
PHALANX_INLINE Vec widen(const Float16* step, int column, int v) {
  return widen(step + column * kPanelRows + v * kLanes);
}
PHALANX_INLINE Vec widen(const BFloat16* step, int column, int v) {
  const Bits words = read<Bits>(step + 2 * v * kLanes);
  return Vec(column ? words & 0xFFFF0000u : words << 16);
}

// Narrowing rounds to nearest, ties to even, as torch does.
PHALANX_INLINE void narrow(Vec v, float* to) { store(to, v); }
PHALANX_INLINE void narrow(Vec v, BFloat16* to) {
  const Bits bits = Bits(v), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v != v ? Bits{} + 0x7FC0 : rounded, Halves));
}

// Sets a row of a panel from `columns` contiguous elements, an even number.
template <class Element>
PHALANX_INLINE void put_row(const Element* from, int64_t columns, Element* panel, int64_t row) {
  for (int64_t k = 0; k < columns; k += 2, panel += kStep) {
    if constexpr (std::is_same_v<Element, BFloat16>) write(panel + 2 * row, read<uint32_t>(from + k));
    else panel[row] = from[k], panel[kPanelRows + row] = from[k + 1];
  }
}

template <class Element>
PHALANX_INLINE void get_row(const Element* panel, int64_t row, int64_t columns, Element* to) {
  for (int64_t k = 0; k < columns; k += 2, panel += kStep) {
    if constexpr (std::is_same_v<Element, BFloat16>) write(to + k, read<uint32_t>(panel + 2 * row));
    else to[k] = panel[row], to[k + 1] = panel[kPanelRows + row];
  }
}

}  // namespace
}  // namespace phalanx
