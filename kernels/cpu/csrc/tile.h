// The inner loop of every product: Rows x (Panels * kStrip) sums, held in registers.
//
// A panel is a sequence of strips, one for each k. Each sum takes its terms in order of k, one multiply_add each, so
// its bits do not depend on the tile's shape or on its place in it. Batch invariance rests on that.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

// Twelve sums, a strip, a multiplier and a mask fill the sixteen registers of AVX2.
constexpr int kTileRows = 6;

// low, high += *x * strip
PHALANX_INLINE void add_product(const float* x, const Strip& strip, Vec& low, Vec& high) {
  const Vec multiplier = splat(*x);
#ifdef PHALANX_AVX2
  // With no register to spare, GCC spills the sums if it is free to choose these instructions' forms and order.
  asm volatile("vfmadd231ps %3, %2, %0\n\tvfmadd231ps %4, %2, %1"
               : "+&x"(low), "+&x"(high)
               : "x"(multiplier), "x"(strip.low), "x"(strip.high));
#else
  low = multiply_add(multiplier, strip.low, low);
  high = multiply_add(multiplier, strip.high, high);
#endif
}

// Every loop here must unroll, or the sums live in memory and run at a third of the speed.
template <int Rows, int Panels>
struct Tile {
  Vec low[Rows][Panels], high[Rows][Panels];

  PHALANX_INLINE void clear() {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
    }
  }

  PHALANX_INLINE void load_from(const float* from, int64_t row_stride) {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        low[r][p] = load(from + r * row_stride + p * kStrip);
        high[r][p] = load(from + r * row_stride + p * kStrip + kLanes);
      }
    }
  }

  PHALANX_INLINE void store_to(float* to, int64_t row_stride) const {
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        store(to + r * row_stride + p * kStrip, low[r][p]);
        store(to + r * row_stride + p * kStrip + kLanes, high[r][p]);
      }
    }
  }

  // One k: sums[r][p] += x[r * row_stride] * strip[p * panel_stride].
  template <class Element>
  PHALANX_INLINE void add(const float* x, int64_t row_stride, const Element* strip, int64_t panel_stride) {
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
      const Strip wide = widen(strip + p * panel_stride);
      PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
        add_product(x + r * row_stride, wide, low[r][p], high[r][p]);
      }
    }
  }
};

// Calls body with `rows` as a compile-time constant, if it is from 1 to Rows.
template <int Rows = kTileRows, class Body>
PHALANX_INLINE void with_rows(int64_t rows, const Body& body) {
  if (rows == Rows) body(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

}  // namespace
}  // namespace phalanx
