// x [tokens, heads, columns + copied] -> out [tokens, heads, rows + copied]: the first part of each head times that
// head's matrix, and the rest as it is. The matrices follow one another, each packed as in weights.h.
//
// Each head is a product as in linear.h, with the same order of sums and the same limits.
#pragma once

#include "linear.h"

namespace phalanx {
namespace {

// A thread arranges this many tokens of one head on its stack.
constexpr int64_t kHeadBand = 48;

template <class Element>
void head_linear(Pool& pool, const float* x, int64_t tokens, int64_t heads, const char* packed, int64_t rows,
                 int64_t columns, int64_t copied, float* out) {
  const int64_t head_panels = ceil_div(rows, kPanelRows), bands = ceil_div(tokens, kHeadBand);
  with_tile<Dense<Element>>(tokens, {}, [&](auto most_rows, auto panels) {
    // For a few tokens, arranging them again is cheap, so threads share a head.
    const int64_t apart = ceil_div(head_panels, panels()), pieces = tokens <= kFewTokens ? apart : 1;
    pool.for_each(heads * bands * pieces, [&](int64_t chunk) {
      const int64_t piece = chunk % pieces, token = chunk / pieces % bands * kHeadBand, head = chunk / pieces / bands;
      const int64_t height = std::min(kHeadBand, tokens - token);
      void* const arranged = __builtin_alloca_with_align(height * (columns + 48) * sizeof(float), 8 * kCacheLine);
      const char* const matrix = packed + head * head_panels * ceil_div(columns, 2) * kStep * sizeof(Element);
      const auto method = Dense<Element>::over(static_cast<char*>(arranged), matrix, columns);
      const int64_t width = rows + copied;
      const Outputs outputs{out + (token * heads + head) * width, nullptr, rows, nullptr, heads * width};
      for (int64_t t = 0; t < height; ++t) {
        const float* const from = x + ((token + t) * heads + head) * (columns + copied);
        method.arrange(t, from, nullptr);
        if (piece == 0) std::copy_n(from + columns, copied, outputs.out + t * outputs.stride + rows);
      }
      const Bands tiles(height, most_rows(), 0);
      for (int64_t first = piece; first < apart; first += pieces) {
        multiply_band<most_rows(), panels()>(method, tiles, 0, tiles.tiles, first, outputs);
      }
    });
  });
}

}  // namespace
}  // namespace phalanx
