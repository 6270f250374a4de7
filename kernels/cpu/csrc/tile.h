// The inner loop of every product: Rows x (Panels * kPanelRows) sums, held in registers.
//
// Each sum takes the steps of its panel in order, and each step in the same way, so its bits do not depend on the
// tile's shape or on its place in it. Batch invariance rests on that.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

// What a panel of Element is multiplied by. For dot products, the other side is rounded to bfloat16 too.
#ifdef PHALANX_PAIR_DOTS
template <class Element>
using Input = std::conditional_t<std::is_same_v<Element, BFloat16>, BFloat16, float>;
#else
template <class Element>
using Input = float;
#endif

// Which of a step's columns count. One that does not may hold anything, NaN included.
enum Columns { kFirst = 1, kSecond = 2, kBoth = 3 };

// Every loop here must unroll, or the sums live in memory and run at a third of the speed.
template <int Rows, int Panels>
struct Tile {
  static constexpr int kWidth = Panels * kVectors;
  Vec sums[Rows][kWidth];

  PHALANX_INLINE void clear() {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = Vec{};
    }
  }

  PHALANX_INLINE void load_from(const float* from, int64_t row_stride) {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = load(from + r * row_stride + v * kLanes);
    }
  }

  PHALANX_INLINE void store_to(float* to, int64_t row_stride) const {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) store(to + r * row_stride + v * kLanes, sums[r][v]);
    }
  }

  // One step, which for panel p is at step + apart[p]. Row r's two inputs are at x + r * row_stride.
  template <Columns Wanted = kBoth, class Element>
  PHALANX_INLINE void add(const float* x, int64_t row_stride, const Element* step, const int64_t (&apart)[Panels]) {
    PHALANX_UNROLL for (int j = 0; j < 2; ++j) {
      if (!(Wanted >> j & 1)) continue;
      if (Rows > 2) conceal(step);
      Vec column[kWidth];
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) column[v] = widen(step + apart[v / kVectors], j, v % kVectors);
      PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec multiplier = splat(x[r * row_stride + j]);
        PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) accumulate(sums[r][v], multiplier, column[v]);
      }
    }
  }

#ifdef PHALANX_PAIR_DOTS
  // The input for a column that does not count must be finite.
  template <Columns Wanted = kBoth>
  PHALANX_INLINE void add(const BFloat16* x, int64_t row_stride, const BFloat16* step, const int64_t (&apart)[Panels]) {
    constexpr uint32_t kKept = (Wanted & kFirst ? 0xFFFFu : 0) | (Wanted & kSecond ? 0xFFFF0000u : 0);
    Bits words[kWidth];
    PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) {
      words[v] = read<Bits>(step + apart[v / kVectors] + v % kVectors * 2 * kLanes) & kKept;
    }
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      const Bits multiplier = Bits(splat(read<float>(x + r * row_stride)));
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) dot_pairs(sums[r][v], multiplier, words[v]);
    }
  }
#endif
};

// Calls body with `count` as a compile-time constant, if it is from Least to Most.
template <int Most, int Least = 1, class Body>
PHALANX_INLINE void with_count(int64_t count, const Body& body) {
  if (count == Most) body(std::integral_constant<int, Most>{});
  else if constexpr (Most > Least) with_count<Most - 1, Least>(count, body);
}

}  // namespace
}  // namespace phalanx
