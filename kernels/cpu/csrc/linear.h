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
constexpr int64_t kLeadBytes = 2048;

// Prefetches from `ahead`, moving on by `ahead_step` bytes every two columns.
template <int Rows, int Panels, class Element>
__attribute__((noinline)) void multiply_tile(const float* x, const Element* strip, int64_t columns, float* out,
                                             int64_t out_stride, const char* ahead, int64_t ahead_step) {
  Tile<Rows, Panels> tile;
  tile.clear();
  const int64_t panel_stride = columns * kStrip;
  for (const float* end = x + columns / 2 * 2; x < end; x += 2, strip += 2 * kStrip, ahead += ahead_step) {
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + p * panel_stride * sizeof(Element));
    tile.add(x, columns, strip, panel_stride);
    tile.add(x + 1, columns, strip + kStrip, panel_stride);
  }
  if (columns % 2) tile.add(x, columns, strip, panel_stride);
  tile.store_to(out, out_stride);
}

template <class Element>
void linear(Pool& pool, const float* x, int64_t tokens, const Element* packed, const float* bias, int64_t rows,
            int64_t columns, float* out) {
  if (tokens == 0) return;
  const int64_t tiles = ceil_div(tokens, kTileRows);
  const int64_t bands = ceil_div(tiles, std::max<int64_t>(4, kBandBytes / (kTileRows * 4 * (columns + 1))));
  const int64_t chunk_rows = kStrip * (tokens <= 2 ? kTilePanels<2> : 1), band_chunks = ceil_div(rows, chunk_rows);
  // Tiles are as even as can be, since a short one is slow: 16 tokens are 6 + 5 + 5.
  const int64_t short_tile = tokens / tiles, long_tiles = tokens % tiles;
  constexpr int64_t kPairBytes = 2 * kStrip * sizeof(Element);

  pool.for_each(bands * band_chunks, [&](int64_t chunk) {
    const int64_t band = chunk / band_chunks, row = chunk % band_chunks * chunk_rows;
    const int64_t width = std::min(chunk_rows, rows - row);
    const int64_t first_tile = band * tiles / bands, end_tile = (band + 1) * tiles / bands;
    const Element* panel = packed + row * columns;
    // The band's tiles each fetch a share of the next panel. A lone tile fetches kLeadBytes ahead of itself.
    const int64_t ahead_step = ceil_div(kPairBytes, end_tile - first_tile);
    const char* ahead = reinterpret_cast<const char*>(panel) + (tiles == 1 ? kLeadBytes : columns * kPairBytes / 2);

    for (int64_t tile = first_tile; tile < end_tile; ++tile, ahead += columns / 2 * ahead_step) {
      const int64_t token = tile * short_tile + std::min(tile, long_tiles), height = short_tile + (tile < long_tiles);
      float* to = out + token * rows + row;
      float ragged[kTileRows * 2 * kStrip];
      const bool direct = width == chunk_rows && !bias;
      with_rows(height, [&](auto constant) {
        constexpr int kRows = decltype(constant)::value;
        const auto multiply = width > kStrip ? multiply_tile<kRows, kTilePanels<kRows>, Element>
                                             : multiply_tile<kRows, 1, Element>;
        multiply(x + token * columns, panel, columns, direct ? to : ragged, direct ? rows : chunk_rows, ahead,
                 ahead_step);
      });
      if (direct) continue;
      for (int64_t r = 0; r < height; ++r) {
        for (int64_t i = 0; i < width; i += kLanes) {
          const Vec sums = load(ragged + r * chunk_rows + i);
          store(to + r * rows + i, bias ? sums + load(bias + row + i, width - i) : sums, width - i);
        }
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
