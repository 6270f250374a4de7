// out [tokens, rows] = x [tokens, columns] @ weight.T + bias, with the weight packed as in weights.h.
//
// Each output sums its columns in order and then adds the bias. Up to about four tokens the limit is memory bandwidth,
// and beyond that multiply_adds, provided that the next panel arrives while this one is in use.
#pragma once

#include "tile.h"

namespace phalanx {
namespace {

// A band of x is multiplied by every panel before the next band is, so it should stay in the level 2 cache.
constexpr int64_t kBandBytes = 128 << 10;

// One or two tokens take several panels at once: a core reads faster from three streams than from one.
constexpr int kFewTokens = 2, kStreams = 3;
// How far a stream is prefetched ahead of its use. Much more than this is slower than no prefetching.
constexpr int64_t kLeadBytes = 768;

// Tokens in tiles, and tiles in bands. Tiles are as even as can be, since a short one is slow: 16 tokens are 6 + 5 + 5.
struct Bands {
  int64_t tiles, count, short_tile, long_tiles;

  Bands(int64_t tokens, int64_t columns)
      : tiles(ceil_div(tokens, kTileRows)),
        count(ceil_div(tiles, std::max<int64_t>(4, kBandBytes / (kTileRows * 4 * (columns + 1))))),
        short_tile(tokens / tiles),
        long_tiles(tokens % tiles) {}

  int64_t first_tile(int64_t band) const { return band * tiles / count; }
  int64_t first_token(int64_t tile) const { return tile * short_tile + std::min(tile, long_tiles); }
  int64_t height(int64_t tile) const { return short_tile + (tile < long_tiles); }
};

// out [height, width] = sums + bias, if there is one.
PHALANX_INLINE void finish(const float* sums, int64_t sums_stride, int height, int64_t width, const float* bias,
                           float* out, int64_t out_stride) {
  for (int r = 0; r < height; ++r) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec sum = load(sums + r * sums_stride + i);
      store(out + r * out_stride + i, bias ? sum + load(bias + i, width - i) : sum, width - i);
    }
  }
}

// Prefetches from `ahead`, moving on by `ahead_step` bytes every two columns.
template <int Rows, int Panels, class Element>
__attribute__((noinline)) void multiply_tile(const float* x, const Element* strip, int64_t columns, float* out,
                                             int64_t out_stride, const char* ahead, int64_t ahead_step) {
  Tile<Rows, Panels> tile;
  tile.clear();
  const int64_t panel_stride = columns * kStrip, panel_bytes = panel_stride * sizeof(Element);
  const char* const panel_end = reinterpret_cast<const char*>(strip) + panel_bytes;
  for (const float* end = x + columns / 2 * 2; x < end; x += 2, strip += 2 * kStrip, ahead += ahead_step) {
    // At the end of its panel, each stream goes on in its panel of the next chunk.
    const char* first = ahead < panel_end ? ahead : ahead + (Panels - 1) * panel_bytes;
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(first + p * panel_bytes);
    tile.add(x, columns, strip, panel_stride);
    tile.add(x + 1, columns, strip + kStrip, panel_stride);
  }
  if (columns % 2) tile.add(x, columns, strip, panel_stride);
  tile.store_to(out, out_stride);
}

template <class Element>
struct Product {
  const float* x;
  const Element* packed;
  const float* bias;
  int64_t rows, columns;
  float* out;

  // The outputs of Rows tokens from `token` and Panels panels from `row`. Prefetches from `lead` bytes into the panel.
  template <int Rows, int Panels>
  void compute(int64_t token, int64_t row, int64_t lead, int64_t lead_step) const {
    constexpr int64_t kWidth = Panels * kStrip;
    const int64_t width = std::min(kWidth, rows - row);
    const Element* panel = packed + row * columns;
    const bool direct = width == kWidth && !bias;
    float *to = out + token * rows + row, staged[Rows * kWidth];
    multiply_tile<Rows, Panels>(x + token * columns, panel, columns, direct ? to : staged, direct ? rows : kWidth,
                                reinterpret_cast<const char*>(panel) + lead, lead_step);
    if (!direct) finish(staged, kWidth, Rows, width, bias ? bias + row : nullptr, to, rows);
  }
};

template <class Element>
void linear(Pool& pool, const float* x, int64_t tokens, const Element* packed, const float* bias, int64_t rows,
            int64_t columns, float* out) {
  constexpr int64_t kPairBytes = 2 * kStrip * sizeof(Element);
  const Product<Element> product{x, packed, bias, rows, columns, out};
  const int64_t panels = ceil_div(rows, kStrip);

  if (tokens <= kFewTokens) {
    // The chunks are groups of kStreams panels, and then the panels left over.
    const int64_t groups = panels / kStreams;
    pool.for_each(groups + panels % kStreams, [&](int64_t chunk) {
      with_rows<kFewTokens>(tokens, [&](auto height) {
        constexpr int kRows = decltype(height)::value;
        const int64_t row = (chunk + std::min(chunk, groups) * (kStreams - 1)) * kStrip;
        if (chunk < groups) product.template compute<kRows, kStreams>(0, row, kLeadBytes, kPairBytes);
        else product.template compute<kRows, 1>(0, row, kLeadBytes, kPairBytes);
      });
    });
    return;
  }

  const Bands bands(tokens, columns);
  pool.for_each(bands.count * panels, [&](int64_t chunk) {
    const int64_t band = chunk / panels, row = chunk % panels * kStrip;
    const int64_t first_tile = bands.first_tile(band), end_tile = bands.first_tile(band + 1);
    // The band's tiles each fetch a share of the next panel.
    const int64_t lead_step = ceil_div(kPairBytes, end_tile - first_tile);
    int64_t lead = bands.tiles == 1 ? kLeadBytes : columns * kPairBytes / 2;
    for (int64_t tile = first_tile; tile < end_tile; ++tile, lead += columns / 2 * lead_step) {
      with_rows(bands.height(tile), [&](auto height) {
        product.template compute<decltype(height)::value, 1>(bands.first_token(tile), row, lead, lead_step);
      });
    }
  });
}

}  // namespace
}  // namespace phalanx
