// out [tokens, rows] = x [tokens, columns] @ weight.T + bias, with the weight packed as in weights.h.
//
// Each output sums its columns in order, in float32, and then adds the bias. For a few tokens the limit is memory
// bandwidth, and beyond that arithmetic, provided that the next panels arrive while these are in use.
#pragma once

#include "product.h"

namespace phalanx {
namespace {

template <class Element>
struct Dense {
  using Factor = Input<Element>;
  static constexpr int kRows = kTileRows, kPanels = kTilePanels;

  const Input<Element>* x;
  int64_t stride;
  const Element* packed;
  int64_t columns;
  int64_t token_bytes = stride * sizeof *x, panel_size = ceil_div(columns, 2) * kStep;
  int64_t panel_bytes = panel_size * sizeof(Element);

  // For the matrix's rows from `panel` on.
  static Dense from_panel(const Factor* x, int64_t stride, const char* packed, int64_t panel, int64_t columns) {
    return {x, stride, reinterpret_cast<const Element*>(packed) + panel * ceil_div(columns, 2) * kStep, columns};
  }

  // Over inputs that `arrange` will write. Rows are an odd number of 64 bytes, so that they fall in different sets of
  // the cache.
  static Dense over(char* arranged, const char* packed, int64_t columns) {
    constexpr int64_t kLine = kCacheLine / sizeof(Input<Element>);
    const int64_t stride = (ceil_div(columns, kLine) | 1) * kLine;
    return {reinterpret_cast<Input<Element>*>(arranged), stride, reinterpret_cast<const Element*>(packed), columns};
  }

  void arrange(int64_t token, const float* inputs, const int32_t*) const {
    Input<Element>* const to = const_cast<Input<Element>*>(x) + token * stride;
    for (int64_t k = 0; k < columns; k += kLanes) store(to + k, load(inputs + k, columns - k));
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(int64_t token, const Work<Panels>& work, float* sums) const {
    int64_t apart[Panels];
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) apart[p] = (work.panels[p] - work.panels[0]) * panel_size;
    const Element* step = packed + work.panels[0] * panel_size;
    const char* ahead = reinterpret_cast<const char*>(step) + work.lead;
    const int64_t row_stride = stride, ahead_step = ceil_div(kStep * sizeof(Element), work.shares);
    const Input<Element>* inputs = x + token * stride;
    Tile<Rows, Panels> tile;
    tile.clear();
    for (const auto* end = inputs + columns / 2 * 2; inputs < end; inputs += 2, step += kStep, ahead += ahead_step) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + apart[p] * sizeof(Element));
      tile.add(inputs, row_stride, step, apart);
    }
    if (columns % 2) tile.template add<kFirst>(inputs, row_stride, step, apart);
    tile.store_to(sums, Panels * kPanelRows);
  }
};

// The method for float32 inputs. `arranged` is scratch, [tokens, columns + 48] floats.
template <class Element>
Dense<Element> over_inputs(Pool& pool, const float* x, int64_t tokens, char* arranged, const char* packed,
                           int64_t columns) {
  if constexpr (std::is_same_v<Input<Element>, float>) {
    return {x, columns, reinterpret_cast<const Element*>(packed), columns};
  } else {
    const auto method = Dense<Element>::over(arranged, packed, columns);
    for_each_row(pool, tokens, columns, [&](int64_t t) { method.arrange(t, x + t * columns, nullptr); });
    return method;
  }
}

template <class Element>
void linear(Pool& pool, const float* x, int64_t tokens, char* arranged, const char* packed, const float* bias,
            int64_t rows, int64_t columns, const Pacing* pacing, float* out) {
  const auto method = over_inputs<Element>(pool, x, tokens, arranged, packed, columns);
  multiply(pool, method, tokens, {out, bias, rows}, Pacing::of(pacing));
}

}  // namespace
}  // namespace phalanx
