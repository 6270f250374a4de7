// As linear.h, and with its bits, for a weight that is packed as in compact.h.
//
// A few tokens are one tile, which unpacks the weights in registers and is limited by memory. With more tokens, that
// tile also writes the weights to a buffer, which stays in the level 2 cache while the other tiles read it. Unpacking
// uses other units of the processor than multiplying does, so it costs less inside a tile than in a pass of its own.
#pragma once

#include "compact.h"
#include "linear.h"

#ifdef PHALANX_BYTE_SHUFFLES
namespace phalanx {
namespace {

// A tile's inputs. Four rows share a pointer, since there are too few registers for one each.
template <int Rows>
struct RowPointers {
  static constexpr int kGroups = ceil_div(Rows, 4);
  const char* groups[kGroups];
  int64_t offsets[4] = {};

  PHALANX_INLINE RowPointers(const Input<BFloat16>* x, int64_t stride) {
    PHALANX_UNROLL for (int g = 0; g < kGroups; ++g) groups[g] = reinterpret_cast<const char*>(x + 4 * g * stride);
    PHALANX_UNROLL for (int r = 1; r < 4; ++r) conceal(offsets[r] = r * stride * sizeof *x);
  }

  PHALANX_INLINE const Input<BFloat16>* at(int row, int column) const {
    return reinterpret_cast<const Input<BFloat16>*>(groups[row / 4] + offsets[row % 4]) + column;
  }

  // Even by no columns, this keeps GCC from holding each address that it has used in a register of its own.
  PHALANX_INLINE void move(int columns) {
    PHALANX_UNROLL for (int g = 0; g < kGroups; ++g) conceal(groups[g] += columns * sizeof(Input<BFloat16>));
  }
};

// As Tile::add, for the step whose first input is `column`. Its weights are words(v), or widened(v, 0 or 1).
template <int Rows, int Panels, class Words, class Widened>
PHALANX_INLINE void add_step(Tile<Rows, Panels>& tile, RowPointers<Rows>& inputs, int column,
                             [[maybe_unused]] const Words& words, [[maybe_unused]] const Widened& widened) {
  constexpr int kWidth = Panels * kVectors;
#ifdef PHALANX_PAIR_DOTS
  Bits pairs[kWidth];
  PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) pairs[v] = words(v);
  PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
    const Bits multiplier = Bits(splat(read<float>(inputs.at(r, column))));
    PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) dot_pairs(tile.sums[r][v], multiplier, pairs[v]);
  }
  inputs.move(0);
#else
  PHALANX_UNROLL for (int j = 0; j < 2; ++j) {
    Vec weights[kWidth];
    PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) weights[v] = widened(v, j);
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec multiplier = splat(*inputs.at(r, column + j));
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) accumulate(tile.sums[r][v], multiplier, weights[v]);
    }
    inputs.move(0);
  }
#endif
}

// Of a unit. If this is a loop, GCC unrolls it too late to keep a tile's sums in registers.
template <class Body>
PHALANX_INLINE void for_each_step(const Body& body) {
  body(0);
  if constexpr (kUnitColumns > 2) body(1);
}

struct Compact {
  using Factor = Input<BFloat16>;

  static constexpr bool kHas32Registers = kLanes == 16;
  // The most rows of a tile that unpacks two panels.
  static constexpr int kPairRows = kHas32Registers ? 8 : 2;
  // The rows of the tile that fills the buffer, the most of one that reads it, and the panels of both.
  static constexpr int kFillingRows = kHas32Registers ? 8 : 4, kRows = kHas32Registers ? 12 : 6;
  static constexpr int kPanels = kHas32Registers ? 2 : 1;
  // A *block* is what the buffer holds: a span of the columns of two or four panels. The steps of a tile's panels
  // alternate in it.
  static constexpr int kBufferSize = 80 << 10, kBufferStep = kPanels * kStep, kSumsStride = 4 * kPanelRows;
  // Each band unpacks the matrix again, so the usual one has up to 264 tokens at any width: half of a step of 512.
  static constexpr int64_t token_bytes = kBandBytes / 264 - 1;

  const Factor* x;
  int64_t stride;
  const char* packed;
  int64_t first_panel, columns;

  static Compact from_panel(const Factor* x, int64_t stride, const char* packed, int64_t panel, int64_t columns) {
    return {x, stride, packed, panel, columns};
  }

  // Columns from `begin` to `end`, for the tile that starts at `token`. It is never copied: a wide read of narrow
  // writes waits for every earlier write, and those of the last tile's outputs miss the cache.
  struct Span {
    int64_t token, begin, end;
  };

  // Unpacking 3-bit codes has a long latency, so it runs a unit ahead of the products.
  struct Source {
    static constexpr bool kIsEarly = kCodes == 8;
    PanelReader reader;
    Bits early[2];

    PHALANX_INLINE void open(const Compact& matrix, int64_t panel) {
      reader.open(matrix.packed, matrix.first_panel + panel, matrix.columns);
      if (kIsEarly) reader.next(0, early);
    }

    // Field by field, for the reason that Span gives.
    PHALANX_INLINE void take(const Source& other) {
      const char *unit = other.reader.unit, *list = other.reader.high.list;
      conceal(unit), conceal(list);
      reader.unit = unit, reader.high.list = list, reader.high.table = other.reader.high.table;
      if (kIsEarly) early[0] = other.early[0], early[1] = other.early[1];
    }

    PHALANX_INLINE void next(int64_t column, Bits (&words)[2]) {
      if (!kIsEarly) return reader.next(column, words);
      words[0] = early[0], words[1] = early[1];
      reader.next(column + kUnitColumns, early);
    }
  };

  // Adds to `sums`, unless the span is the first. If it Fills, it writes the weights to `kept`, and moves `given` on.
  template <int Rows, int Panels, bool Fills>
  __attribute__((noinline)) void unpacking_tile(const Span& span, Source* given, int64_t lead_bytes, BFloat16* kept,
                                                float* sums) const {
    Source sources[Panels];
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) sources[p].take(given[p]);
    RowPointers<Rows> inputs(x + span.token * stride + span.begin, stride);
    Tile<Rows, Panels> tile;
    if (Fills && span.begin) tile.load_from(sums, kSumsStride);
    else tile.clear();
    for (int64_t k = span.begin, end = span.end; k < end; k += kUnitColumns, inputs.move(kUnitColumns)) {
      Bits unit[Panels][2];
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        sources[p].reader.prefetch(lead_bytes);
        sources[p].next(k, unit[p]);
      }
      for_each_step([&](int step) PHALANX_LAMBDA {
        Bits words[Panels * kVectors];
        PHALANX_UNROLL for (int v = 0; v < Panels * kVectors; ++v) {
          words[v] = unit[v / kVectors][step + v % kVectors];
          if (Fills) write(kept + 2 * v * kLanes, words[v]);
        }
        if (Fills) kept += kBufferStep;
        add_step(
            tile, inputs, 2 * step, [&](int v) PHALANX_LAMBDA { return words[v]; },
            [&](int v, int j) PHALANX_LAMBDA { return widen(words[v], j); });
      });
    }
    tile.store_to(sums, kSumsStride);
    PHALANX_UNROLL for (int p = 0; p < Fills * Panels; ++p) given[p].take(sources[p]);
  }

  // It prefetches from `ahead`, and moves that on by `ahead_step` for each unit.
  template <int Rows>
  __attribute__((noinline)) void buffered_tile(const Span& span, const BFloat16* kept, const char* ahead,
                                               int64_t ahead_step, float* sums) const {
    RowPointers<Rows> inputs(x + span.token * stride + span.begin, stride);
    Tile<Rows, kPanels> tile;
    if (span.begin) tile.load_from(sums, kSumsStride);
    else tile.clear();
    const BFloat16* const end = kept + (span.end - span.begin) / 2 * kBufferStep;
    for (; kept < end; kept += kUnitColumns / 2 * kBufferStep, ahead += ahead_step, inputs.move(kUnitColumns)) {
      __builtin_prefetch(ahead, 0, 2);
      for_each_step([&](int step) PHALANX_LAMBDA {
        const BFloat16* const from = kept + step * kBufferStep;
        add_step(
            tile, inputs, 2 * step, [from](int v) PHALANX_LAMBDA { return read<Bits>(from + 2 * v * kLanes); },
            [from](int v, int j) PHALANX_LAMBDA {
              if (kHas32Registers) return widen(read<Bits>(from + 2 * v * kLanes), j);
              // A shift of the words that start one element later needs no register for a mask.
              return widen(read<Bits>(from + 2 * v * kLanes + j), 0);
            });
      });
    }
    tile.store_to(sums, kSumsStride);
  }

  // What takes the sums of each finished tile. It hides its type, so that `multiply_blocks` is compiled once.
  struct Finisher {
    const void* body;
    void (*call)(const void* body, int64_t token, int64_t height, const float* sums);
  };

  // For more than kFillingRows tokens, from `first_token`.
  __attribute__((noinline)) void multiply_blocks(int64_t first_token, int64_t tokens, Source* sources, int64_t panels,
                                                 int64_t lead_bytes, const Finisher finisher) const {
    alignas(kCacheLine) BFloat16 buffer[kBufferSize + 1];
    const int64_t spans = ceil_div(columns, kBufferSize / kPanelRows / panels);
    const int64_t width = ceil_div(columns / kCompactColumns, spans) * kCompactColumns;
    // Between spans, every tile's sums wait here.
    const int64_t sums_bytes = (spans > 1 ? tokens : kRows) * kSumsStride * sizeof(float);
    float* const sums = static_cast<float*>(__builtin_alloca_with_align(sums_bytes, 8 * kCacheLine));
    const Bands tiles(tokens - kFillingRows, kRows, 0, first_token + kFillingRows);
    // The tiles take turns at the panels, and each prefetches a share of one's next block.
    const int64_t ahead_step = std::min<int64_t>(ceil_div(kUnitBytes, ceil_div(tiles.tiles, kPanels)), kCacheLine);
    for (int64_t begin = 0; begin < columns; begin += width) {
      const int64_t end = std::min(begin + width, columns);
      for (int64_t p = 0; p < panels; p += kPanels) {
        unpacking_tile<kFillingRows, kPanels, true>({first_token, begin, end}, sources + p, lead_bytes,
                                                    buffer + p * kPanelRows * width, sums + p * kPanelRows);
      }
      if (end == columns) finisher.call(finisher.body, first_token, kFillingRows, sums);
      for (int64_t tile = 0, turn = 0, offset = lead_bytes; tile < tiles.tiles; ++tile) {
        const int64_t token = tiles.first_token(tile), height = tiles.height(tile);
        float* const own = sums + (spans > 1 ? token - first_token : 0) * kSumsStride;
        for (int64_t p = 0; p < panels; p += kPanels) {
          with_count<kRows>(height, [&](auto rows) {
            buffered_tile<rows()>({token, begin, end}, buffer + p * kPanelRows * width,
                                  sources[turn].reader.unit + offset, ahead_step, own + p * kPanelRows);
          });
          if (++turn == panels) turn = 0, offset += ahead_step * width / kUnitColumns;
        }
        if (end == columns) finisher.call(finisher.body, token, height, own);
      }
    }
  }
};

template <class Body>
void with_tile_of(const Compact& method, int64_t tokens, const Pacing&, const Body& body) {
  using std::integral_constant;
  constexpr int kPairRows = Compact::kPairRows, kFillingRows = Compact::kFillingRows, kRows = Compact::kRows;
  if (tokens <= kPairRows) return body(integral_constant<int, kPairRows>{}, integral_constant<int, 2>{});
  if constexpr (kFillingRows > kPairRows) {
    if (tokens <= kFillingRows) return body(integral_constant<int, kFillingRows>{}, integral_constant<int, 1>{});
  }
  // Wide inputs come from beyond the level 2 cache, so more panels share each reading. Smaller chunks are otherwise
  // better, since threads then end closer together.
  if (tokens >= 64 && method.columns * sizeof *method.x >= 8192) {
    return body(integral_constant<int, kRows>{}, integral_constant<int, 4>{});
  }
  body(integral_constant<int, kRows>{}, integral_constant<int, 2>{});
}

template <int MostRows, int Panels, class Sink>
void multiply_band(const Compact& method, const Bands& bands, int64_t first_tile, int64_t end_tile, int64_t first,
                   const Sink& outputs, int64_t lead_bytes) {
  const int64_t panels = ceil_div(outputs.rows, kPanelRows), apart = ceil_div(panels, Panels);
  const int64_t first_token = bands.first_token(first_tile), tokens = bands.first_token(end_tile) - first_token;
  Compact::Source sources[Panels];
  for (int p = 0; p < Panels; ++p) sources[p].open(method, first + p * apart < panels ? first + p * apart : first);
  const auto put = [&](int64_t token, int64_t height, const float* sums) {
    for (int p = 0; p < Panels && first + p * apart < panels; ++p) {
      outputs.put(sums + p * kPanelRows, Compact::kSumsStride, token, height, first + p * apart);
    }
  };
  // Unpacking fills the processor's window, so its own reads reach less far ahead than those of plain panels.
  lead_bytes *= 4;
  if constexpr (MostRows == Compact::kRows) {
    const auto call = [](const void* body, int64_t token, int64_t height, const float* sums) {
      (*static_cast<decltype(put)*>(body))(token, height, sums);
    };
    method.multiply_blocks(first_token, tokens, sources, Panels, lead_bytes, {&put, call});
  } else {
    alignas(kCacheLine) float sums[MostRows * Compact::kSumsStride];
    with_count<MostRows, Panels == 1 ? Compact::kPairRows + 1 : 1>(tokens, [&](auto rows) {
      const Compact::Span whole{first_token, 0, method.columns};
      method.unpacking_tile<rows(), Panels, false>(whole, sources, lead_bytes, nullptr, sums);
    });
    put(first_token, tokens, sums);
  }
}

// As `linear`.
void linear_compact(Pool& pool, const float* x, int64_t tokens, char* arranged, const char* packed, const float* bias,
                    int64_t rows, int64_t columns, const Pacing* pacing, float* out) {
  const auto dense = over_inputs<BFloat16>(pool, x, tokens, arranged, packed, columns);
  multiply(pool, Compact{dense.x, dense.stride, packed, 0, columns}, tokens, {out, bias, rows}, Pacing::of(pacing));
}

}  // namespace
}  // namespace phalanx
#endif
