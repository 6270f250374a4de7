// out [choices, rows]: each choice's input times the matrix of its expert, plus that one's bias.
//
// Inputs are put in order of expert, and each expert that has any is then an ordinary product, as in linear.h,
// bytes.h or floats.h. The other experts are never read.
#pragma once

#include "linear.h"
#include "quantized.h"

namespace phalanx {
namespace {

struct Expert {
  const char* packed;
  const float* bias;
  const int32_t* sources;
};

// `share` choices in a row have the same input. `arranged` is scratch, as for one product of all the choices.
// `groups` is 0 for a dense matrix.
template <Format Coding, class Element>
void expert_linear(Pool& pool, const float* x, int64_t choices, int64_t share, int64_t columns, const int32_t* chosen,
                   const int32_t* order, const int32_t* starts, const Expert* experts, int64_t count, char* arranged,
                   int64_t rows, int64_t groups, int64_t group_size, const Pacing* given, float* out) {
  const Pacing pacing = Pacing::of(given);
  const auto method_of = [&](const char* packed) {
    if constexpr (Coding == kDense) return Dense<Element>::over(arranged, packed, columns);
    else return code_product<Coding, Element>(arranged, packed, groups, group_size);
  };
  using Method = decltype(method_of(nullptr));
  for_each_row(pool, choices, columns, [&](int64_t i) {
    method_of(nullptr).arrange(i, x + order[i] / share * columns, experts[chosen[order[i]]].sources);
  });

  int32_t* const busy = static_cast<int32_t*>(__builtin_alloca(count * sizeof(int32_t)));
  int64_t busy_count = 0, most = 0;
  for (int64_t e = 0; e < count; ++e) {
    if (starts[e + 1] > starts[e]) busy[busy_count++] = e;
    most = std::max<int64_t>(most, starts[e + 1] - starts[e]);
  }
  with_tile<Method>(most, pacing, [&](auto most_rows, auto panels) {
    const int64_t apart = ceil_div(ceil_div(rows, kPanelRows), panels());
    pool.for_each(busy_count * apart, [&](int64_t chunk) {
      const int64_t e = busy[chunk / apart];
      const Method method = method_of(experts[e].packed);
      const Bands bands(starts[e + 1] - starts[e], most_rows(), 0, starts[e]);
      const Outputs outputs{out, experts[e].bias, rows, order};
      multiply_band<most_rows(), panels()>(method, bands, 0, bands.tiles, chunk % apart, outputs, pacing.lead_bytes);
    });
  });
}

}  // namespace
}  // namespace phalanx
