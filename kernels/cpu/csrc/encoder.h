// An encoder's attention, in which each token sees its whole sequence and there is no cache. And pooling.
//
// qkv is [tokens, 3, heads, head_size], and out is [tokens, heads, head_size]. Each lane holds one query, so keys and
// values are read where they lie, and a softmax needs no sum across lanes. Keys are taken in order, in runs that start
// at their sequence's first token, under a running softmax. So a token's bits depend on its own sequence alone.
// Limited by arithmetic, of which the exponential is a fifth when heads are small.
#pragma once

#include "tile.h"

namespace phalanx {
namespace {

constexpr int kLargestEncoderHead = 256, kEncoderKeys = 8 * kTileRows;
constexpr int kEncoderQueries = kTilePanels * kPanelRows, kEncoderChunk = 4 * kEncoderQueries;

// sums[r][lane] += rows[r][k * step] * columns[k][lane], for k below `depth`.
template <int Panels>
PHALANX_INLINE void add_products(Tile<kTileRows, Panels>& tile, const float* const (&rows)[kTileRows], int64_t step,
                                 const float* columns, int64_t depth) {
  constexpr int kWidth = Panels * kVectors;
  for (int64_t at = 0; depth > 0; --depth, at += step, columns += Panels * kPanelRows) {
    Vec column[kWidth];
    PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) column[v] = load(columns + v * kLanes);
    PHALANX_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec multiplier = splat(rows[r][at]);
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) accumulate(tile.sums[r][v], multiplier, column[v]);
    }
  }
}

// One head of one sequence. Each pointer is to that head of the first token.
struct EncoderHead {
  const float *queries, *keys, *values;
  float* out;
  int64_t length, size, width;  // a row of `out` has `width` elements, and one of the others three times that

  // scores [count, lanes] of the keys from `first`. A tile that passes the end repeats the last key.
  template <int Panels>
  __attribute__((noinline)) void score(const float* turned, int64_t first, int64_t count, float* scores) const {
    for (int64_t key = 0; key < count; key += kTileRows) {
      const float* rows[kTileRows];
      PHALANX_UNROLL for (int r = 0; r < kTileRows; ++r) {
        rows[r] = keys + (first + std::min(key + r, count - 1)) * 3 * width;
      }
      Tile<kTileRows, Panels> tile;
      tile.clear();
      add_products(tile, rows, 1, turned, size);
      tile.store_to(scores + key * Panels * kPanelRows, Panels * kPanelRows);
    }
  }

  // sums [size, lanes] = sums * decay + the values from `first`, times weights [count, lanes].
  template <int Panels>
  __attribute__((noinline)) void mix(const float* weights, int64_t first, int64_t count, const Vec* decay,
                                     float* sums) const {
    for (int64_t d = 0; d < size; d += kTileRows, sums += kTileRows * Panels * kPanelRows) {
      const float* rows[kTileRows];
      Tile<kTileRows, Panels> tile;
      PHALANX_UNROLL for (int r = 0; r < kTileRows; ++r) {
        rows[r] = values + first * 3 * width + std::min(d + r, size - 1);
        PHALANX_UNROLL for (int v = 0; v < Panels * kVectors; ++v) {
          tile.sums[r][v] = first ? load(sums + r * Panels * kPanelRows + v * kLanes) * decay[v] : Vec{};
        }
      }
      add_products(tile, rows, 3 * width, weights, count);
      tile.store_to(sums, Panels * kPanelRows);
    }
  }

  template <int Panels>
  void attend(int64_t first_query, int64_t count) const {
    constexpr int kWidth = Panels * kVectors, kQueries = Panels * kPanelRows;
    alignas(kCacheLine) float turned[kLargestEncoderHead * kQueries], scores[kEncoderKeys * kQueries];
    alignas(kCacheLine) float sums[(kLargestEncoderHead + kTileRows) * kQueries];
    const float scale = 1 / std::sqrt(float(size));
    if (count < kQueries) std::fill_n(turned, size * kQueries, 0.f);
    for (int64_t q = 0; q < count; ++q) {
      const float* const query = queries + (first_query + q) * 3 * width;
      for (int64_t d = 0; d < size; ++d) turned[d * kQueries + q] = query[d] * scale;
    }
    Vec highest[kWidth], total[kWidth] = {}, decay[kWidth];
    std::fill_n(highest, kWidth, splat(std::numeric_limits<float>::lowest()));
    for (int64_t first = 0; first < length; first += kEncoderKeys) {
      const int64_t seen = std::min<int64_t>(kEncoderKeys, length - first);
      score<Panels>(turned, first, seen, scores);
      for (int v = 0; v < kWidth; ++v) {
        float* const own = scores + v * kLanes;
        Vec top = highest[v], added{};
        for (int64_t key = 0; key < seen; ++key) top = larger(load(own + key * kQueries), top);
        for (int64_t key = 0; key < seen; ++key) {
          const Vec weight = exp_nonpositive(load(own + key * kQueries) - top);
          store(own + key * kQueries, weight);
          added += weight;
        }
        decay[v] = exp_nonpositive(highest[v] - top);
        total[v] = multiply_add(total[v], decay[v], added);
        highest[v] = top;
      }
      mix<Panels>(scores, first, seen, decay, sums);
    }
    for (int64_t q = 0; q < count; ++q) {
      float* const to = out + (first_query + q) * width;
      const float share = 1 / total[q / kLanes][q % kLanes];
      for (int64_t d = 0; d < size; ++d) to[d] = sums[d * kQueries + q] * share;
    }
  }
};

// Sequence s owns the tokens starts[s] to starts[s + 1], and none has more than `longest`.
void encoder_attention(Pool& pool, const float* qkv, const int32_t* starts, int64_t sequences, int64_t longest,
                       int64_t heads, int64_t head_size, float* out) {
  const int64_t width = heads * head_size, parts = ceil_div(longest, kEncoderChunk);
  pool.for_each(sequences * heads * parts, [&](int64_t chunk) {
    const int64_t sequence = chunk / parts / heads, column = chunk / parts % heads * head_size;
    const int64_t start = starts[sequence], length = starts[sequence + 1] - start;
    const float* const own = qkv + start * 3 * width + column;
    const EncoderHead head{own, own + width, own + 2 * width, out + start * width + column, length, head_size, width};
    const int64_t begin = chunk % parts * kEncoderChunk, end = std::min(begin + kEncoderChunk, length);
    for (int64_t first = begin; first < end; first += kEncoderQueries) {
      const int64_t count = std::min<int64_t>(kEncoderQueries, end - first);
      with_count<kTilePanels>(ceil_div(count, kPanelRows), [&](auto panels) { head.attend<panels()>(first, count); });
    }
  });
}

// As POOL_MODES in kernels/ops.py.
enum PoolMode { kPoolSum, kPoolWeighted, kPoolMax };

// Folds rows of x into sums [count, width], in their order. A span is its first row, its number of rows, and its first
// row's position. Limited by cache bandwidth.
void pool_rows(Pool& pool, const float* x, const int32_t* spans, int64_t count, int64_t width, int64_t mode,
               float* sums) {
  pool.for_each(count, [&](int64_t s) {
    const int32_t* const span = spans + 3 * s;
    float* const totals = sums + s * width;
    for (int64_t r = 0; r < span[1]; ++r) {
      const float* const row = x + (span[0] + r) * width;
      const float weight = mode == kPoolWeighted ? span[2] + r + 1 : 1;
      for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
        const Vec value = load(row + i, left), total = load(totals + i, left);
        if (mode == kPoolMax) store(totals + i, value != value ? value : larger(value, total), left);
        else store(totals + i, total + value * weight, left);
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
