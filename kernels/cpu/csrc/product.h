// Cuts out [tokens, rows] = x @ weight.T + bias into tiles, and shares them among threads, for any kind of weight.
//
// A tile's panels are far apart, so each is part of a stream that runs on into the next chunk's. A Method has kRows
// and kPanels, its largest tile; token_bytes and panel_bytes; and multiply<Rows, Panels>(token, work, sums).
#pragma once

#include "tile.h"

namespace phalanx {
namespace {

// A band of x is multiplied by every panel before the next band is, so it should stay in the level 2 cache.
constexpr int64_t kBandBytes = kLanes * (16 << 10);

// One or two tokens take several panels at once: a core reads faster from three streams than from one.
// Short vectors leave registers for only two.
constexpr int kFewTokens = 2, kStreams = kVectors < 4 ? 3 : 2;
// How far a stream is prefetched ahead of its use. Much more than this is slower than no prefetching.
constexpr int64_t kLeadBytes = 768;

// The settings that the chooser times (kernels/cpu/pacing.py). They change only the order in which memory is read, and
// never the order of a sum.
struct Pacing {
  int64_t band_bytes = kBandBytes, lead_bytes = kLeadBytes;
  // With 0, a few tokens take one stream, as many tokens do.
  int64_t has_streams = 1;

  // Null stands for the defaults.
  static Pacing of(const Pacing* given) { return given ? *given : Pacing{}; }
};

// Tokens in tiles, and tiles in bands. Tiles are as even as can be, since a short one is slow: 16 tokens are 6 + 5 + 5.
struct Bands {
  int64_t tiles, count, short_tile, long_tiles, origin;

  Bands(int64_t tokens, int64_t tile_rows, int64_t token_bytes, int64_t origin = 0, int64_t band_bytes = kBandBytes)
      : tiles(ceil_div(tokens, tile_rows)),
        count(ceil_div(tiles, std::max<int64_t>(4, band_bytes / (tile_rows * (token_bytes + 1))))),
        short_tile(tokens / tiles),
        long_tiles(tokens % tiles),
        origin(origin) {}

  int64_t first_tile(int64_t band) const { return band * tiles / count; }
  int64_t first_token(int64_t tile) const { return origin + tile * short_tile + std::min(tile, long_tiles); }
  int64_t height(int64_t tile) const { return short_tile + (tile < long_tiles); }
};

// A tile's panels, and what it prefetches of each stream.
template <int Panels>
struct Work {
  int64_t panels[Panels];
  int64_t lead;    // in bytes from the panel's start
  int64_t shares;  // it moves on by one byte for this many that it reads
};

struct Outputs {
  float* out;
  const float* bias;
  int64_t rows;
  const int32_t* order = nullptr;  // where each token goes, if not in its own place
  int64_t stride = rows;

  // A panel's outputs for `height` tokens: sums + bias, if there is one.
  PHALANX_INLINE void put(const float* sums, int64_t sums_stride, int64_t token, int64_t height, int64_t panel) const {
    const int64_t row = panel * kPanelRows, width = std::min<int64_t>(kPanelRows, rows - row);
    if (!order && !bias && width == kPanelRows) {
      float* to = out + token * stride + row;
      for (int64_t r = 0, to_stride = stride; r < height; ++r, to += to_stride, sums += sums_stride) {
        PHALANX_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) store(to + i, load(sums + i));
      }
      return;
    }
    for (int64_t r = 0; r < height; ++r) {
      float* const to = out + (order ? order[token + r] : token + r) * stride + row;
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec sum = load(sums + r * sums_stride + i);
        store(to + i, bias ? sum + load(bias + row + i, width - i) : sum, width - i);
      }
    }
  }
};

// Some tiles, for the panels of which `first` is the first. A Sink has the `rows` and `put` of Outputs.
template <int MostRows, int Panels, class Method, class Sink>
void multiply_band(const Method& method, const Bands& bands, int64_t first_tile, int64_t end_tile, int64_t first,
                   const Sink& outputs, int64_t lead_bytes = kLeadBytes) {
  const int64_t panels = ceil_div(outputs.rows, kPanelRows), apart = ceil_div(panels, Panels);
  // A band's tiles each fetch a share of the next panels.
  Work<Panels> work{{}, bands.tiles == 1 ? lead_bytes : method.panel_bytes, end_tile - first_tile};
  // A stream that has ended repeats the first, and its sums are dropped.
  for (int p = 0; p < Panels; ++p) work.panels[p] = first + p * apart < panels ? first + p * apart : first;
  for (int64_t tile = first_tile; tile < end_tile; ++tile, work.lead += method.panel_bytes / work.shares) {
    const int64_t token = bands.first_token(tile), height = bands.height(tile);
    alignas(kCacheLine) float sums[MostRows * Panels * kPanelRows];
    with_count<MostRows>(height, [&](auto rows) { method.template multiply<rows()>(token, work, sums); });
    for (int p = 0; p < Panels && first + p * apart < panels; ++p) {
      outputs.put(sums + p * kPanelRows, Panels * kPanelRows, token, height, work.panels[p]);
    }
  }
}

// Calls body with the most rows and the panels of the tile that suits this many tokens, as constants.
template <class Method, class Body>
void with_tile(int64_t tokens, const Pacing& pacing, const Body& body) {
  using std::integral_constant;
  if constexpr (Method::kPanels < kStreams) {
    // As many tokens as the registers hold the sums of.
    constexpr int kFew = std::clamp(Method::kRows * Method::kPanels / kStreams, 1, kFewTokens);
    if (tokens <= kFew && pacing.has_streams) {
      return body(integral_constant<int, kFew>{}, integral_constant<int, kStreams>{});
    }
  }
  body(integral_constant<int, Method::kRows>{}, integral_constant<int, Method::kPanels>{});
}

// A method with tiles of its own overloads this and multiply_band.
template <class Method, class Body>
void with_tile_of(const Method&, int64_t tokens, const Pacing& pacing, const Body& body) {
  with_tile<Method>(tokens, pacing, body);
}

template <class Method>
void multiply(Pool& pool, const Method& method, int64_t tokens, const Outputs& outputs, const Pacing& pacing) {
  if (tokens == 0) return;
  with_tile_of(method, tokens, pacing, [&](auto most_rows, auto panels) {
    const int64_t apart = ceil_div(ceil_div(outputs.rows, kPanelRows), panels());
    const Bands bands(tokens, most_rows(), method.token_bytes, 0, pacing.band_bytes);
    pool.for_each(bands.count * apart, [&](int64_t chunk) {
      const int64_t first_tile = bands.first_tile(chunk / apart), end_tile = bands.first_tile(chunk / apart + 1);
      multiply_band<most_rows(), panels()>(method, bands, first_tile, end_tile, chunk % apart, outputs,
                                           pacing.lead_bytes);
    });
  });
}

}  // namespace
}  // namespace phalanx
