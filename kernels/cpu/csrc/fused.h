// Dense products whose inputs are an Operand, and whose outputs go where their reader wants them.
//
// They give the bits of linear.h and activation.h. A prefill's activations do not fit the level 2 cache, so each pass
// over them that is saved here would have cost more than its arithmetic.
#pragma once

#include "activation.h"
#include "linear.h"
#include "operand.h"

namespace phalanx {
namespace {

template <class Method>
void linear_into(Pool& pool, const typename Method::Factor* x, int64_t stride, int64_t tokens, const char* packed,
                 const float* bias, int64_t rows, int64_t columns, const Pacing* pacing, float* out,
                 int64_t out_stride) {
  const Method method = Method::from_panel(x, stride, packed, 0, columns);
  multiply(pool, method, tokens, {out, bias, rows, nullptr, out_stride}, Pacing::of(pacing));
}

// The most tokens in a band, whose gates wait on the stack for their other factors.
constexpr int64_t kMostGatedTokens = 272;

// Takes the sums of a band's gates, and then those of the matching rows of the matrix's second half.
struct GatedOutputs {
  float* gates;  // [streams, kMostGatedTokens, kPanelRows]
  const float* bias;
  int64_t rows, apart, first_token, is_gelu;
  const Operand* out;  // null for the gates

  PHALANX_INLINE void put(const float* sums, int64_t sums_stride, int64_t token, int64_t height, int64_t panel) const {
    const int64_t row = panel * kPanelRows;
    float* const kept = gates + (panel / apart * kMostGatedTokens + token - first_token) * kPanelRows;
    for (int64_t r = 0; r < height; ++r) {
      PHALANX_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) {
        Vec sum = load(sums + r * sums_stride + i);
        if (bias) sum += load(bias + row + i);
        float* const gate = kept + r * kPanelRows + i;
        if (out) out->put((token + r) * out->stride + row + i, load(gate) * sum, kLanes);
        else store(gate, is_gelu ? gelu_of(sum) : sum * sigmoid(sum));
      }
    }
  }
};

// out [tokens, width] = silu or gelu of the first half of x @ weight.T + bias, times the second half. The width is
// whole panels.
template <class Method>
void gate_into(Pool& pool, const typename Method::Factor* x, int64_t stride, int64_t tokens, const char* packed,
               const float* bias, int64_t width, int64_t columns, int64_t is_gelu, const Pacing* given,
               int64_t out_stride, int64_t is_rounded, char* out) {
  if (tokens == 0) return;
  const Pacing pacing = Pacing::of(given);
  const Operand operand{out, out_stride, is_rounded};
  const int64_t half = width / kPanelRows;
  const Method halves[] = {Method::from_panel(x, stride, packed, 0, columns),
                           Method::from_panel(x, stride, packed, half, columns)};
  with_tile_of(halves[0], tokens, pacing, [&](auto most_rows, auto panels) {
    const int64_t apart = ceil_div(half, panels()), token_bytes = halves[0].token_bytes;
    const Bands bands(tokens, most_rows(), token_bytes, 0, std::min(pacing.band_bytes, kMostGatedTokens * token_bytes));
    pool.for_each(bands.count * apart, [&](int64_t chunk) {
      const int64_t first_tile = bands.first_tile(chunk / apart), end_tile = bands.first_tile(chunk / apart + 1);
      alignas(kCacheLine) float gates[panels() * kMostGatedTokens * kPanelRows];
      for (int64_t second = 0; second < 2; ++second) {
        GatedOutputs outputs{gates, bias, width, apart, bands.first_token(first_tile), is_gelu, nullptr};
        if (second) outputs.bias = bias ? bias + width : nullptr, outputs.out = &operand;
        multiply_band<most_rows(), panels()>(halves[second], bands, first_tile, end_tile, chunk % apart, outputs,
                                             pacing.lead_bytes);
      }
    });
  });
}

}  // namespace
}  // namespace phalanx
