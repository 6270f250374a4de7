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

// What a widened element must be multiplied by. Kernels fold it into a scale that they apply anyway.
template <class Element>
constexpr float kUnit = std::is_same_v<Element, Float8> ? 256 : 1;

// kLanes consecutive elements.
PHALANX_INLINE Vec widen(const float* from) { return load(from); }
PHALANX_INLINE Vec widen(const BFloat16* from) { return Vec(__builtin_convertvector(read<Halves>(from), Bits) << 16); }
PHALANX_INLINE Vec widen(const Float8* from) {
  // The fields move to their places in a Float16, where the exponent's top bit is then a copy of the sign. The sum's
  // copy clears that bit, unless the code is NaN, whose carry leaves it set.
  const Halves moved = sign_extend(from) << 7, halves = moved ^ ((moved + 0x80) & 0x4000);
  return widen(reinterpret_cast<const Float16*>(&halves));
}

// Vector v of a step's column 0 or 1.
template <class Element>
PHALANX_INLINE Vec widen(const Element* step, int column, int v) {
  return widen(step + column * kPanelRows + v * kLanes);
}
PHALANX_INLINE Vec widen(Bits words, int column) { return Vec(column ? words & 0xFFFF0000u : words << 16); }
PHALANX_INLINE Vec widen(const BFloat16* step, int column, int v) {
  return widen(read<Bits>(step + 2 * v * kLanes), column);
}

// Narrowing rounds to nearest, ties to even, as torch does.
PHALANX_INLINE void narrow(Vec v, float* to) { store(to, v); }
PHALANX_INLINE void narrow(Vec v, BFloat16* to) {
  const Bits bits = Bits(v), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v != v ? Bits{} + 0x7FC0 : rounded, Halves));
}

// Beyond 448 it saturates.
PHALANX_INLINE void narrow(Vec v, Float8* to) {
  const Vec magnitude = Vec(Bits(v) & 0x7FFFFFFF), limited = magnitude > 448.f ? splat(448) : magnitude;
  const Bits bits = Bits(limited), normal = (bits - (120u << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  // The last place of 2^14 is the least subnormal.
  const Bits subnormal = Bits(limited + 0x1p14f) & 15;
  const Bits code = v != v ? Bits{} + 0x7F : limited < 0x1p-6f ? subnormal : normal;
  write(to, __builtin_convertvector(code | (Bits(v) >> 24 & 0x80), Bytes));
}

// As a cache holds numbers. Only an E4M3 cache has a scale.
template <class Element>
PHALANX_INLINE void to_cache(Vec v, float scale, Element* to) {
  narrow(std::is_same_v<Element, Float8> ? v / scale : v, to);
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
