// A sparse indexer: queries [tokens, heads, width] and weights [tokens, heads], over keys as in vector_cache.h
// -> out [tokens, count], the slots of each token's best positions in order of position, and then -1.
//
// A product sums over the width in order, and a score sums weight * relu(product) over the heads in order. The cache's
// scale is positive, so it changes no rank and is left out. The selection is exact. Limited by arithmetic.
#pragma once

#include "vector_cache.h"

namespace phalanx {
namespace {

// The heads whose products a thread holds at once.
constexpr int64_t kIndexRows = 64;

// Integers in the order of the scores. NaN counts as minus infinity, and -0 as 0.
PHALANX_INLINE Mask ranks_of(Vec scores) {
  const Mask bits = Mask(scores != scores ? splat(-kInfinity) : scores + 0.f);
  return bits ^ (bits >> 31 & 0x7FFFFFFF);
}

// Fills ranks [kSpan] for one token. Those past `count` are below every score's.
template <class Element, class Staged>
void rank_span(const VectorCache<Element, Staged>& cache, const SpanSlots& span, int64_t count, const float* queries,
               const float* weights, int64_t heads, int32_t* ranks) {
  alignas(kCacheLine) float products[kIndexRows * kSpan], scores[kSpan] = {};
  for (int64_t first = 0; first < heads; first += kIndexRows) {
    const int64_t rows = std::min(kIndexRows, heads - first);
    score_span(cache, span, count, queries + first * cache.width, rows, products);
    for (int64_t r = 0; r < rows; ++r) {
      const Vec weight = splat(weights[first + r]);
      for (int64_t i = 0; i < count; i += kLanes) {
        store(scores + i, multiply_add(weight, larger(Vec{}, load(products + r * kSpan + i)), load(scores + i)));
      }
    }
  }
  for (int64_t i = 0; i < count; i += kLanes) write(ranks + i, ranks_of(load(scores + i)));
  std::fill(ranks + count, ranks + kSpan, std::numeric_limits<int32_t>::min());
}

inline int64_t count_above(const int32_t* ranks, int64_t length, int32_t bound) {
  Mask counts{};
  for (int64_t i = 0; i < length; i += kLanes) counts -= read<Mask>(ranks + i) > bound;
  return sum_lanes(counts);
}

// For more than `count` ranks. The earlier position wins a tie.
inline void keep_best(const int32_t* ranks, int64_t length, const int32_t* table, int64_t count, int32_t* out) {
  // Bisects for the least rank that is kept, which is the least bound that fewer than `count` are above.
  int64_t low = std::numeric_limits<int32_t>::min(), high = std::numeric_limits<int32_t>::max();
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (count_above(ranks, length, middle) < count) high = middle;
    else low = middle + 1;
  }
  const int32_t least = low;
  int64_t ties = count - count_above(ranks, length, least);
  for (int64_t first = 0; first < length; first += kLanes) {
    for (unsigned lanes = lanes_set(read<Mask>(ranks + first) >= least); lanes; lanes &= lanes - 1) {
      const int64_t position = first + __builtin_ctz(lanes);
      if (ranks[position] > least || ties-- > 0) *out++ = slot_at(table, position);
    }
  }
}

// `ranks` is scratch for `capacity` positions, at least the whole spans of the longest context.
template <class Element, class Staged>
void select_slots(Pool& pool, const float* queries, const float* weights, int64_t tokens, int64_t heads,
                  const Element* keys, int64_t width, int64_t sequence_count, const int32_t* query_starts,
                  const int32_t* context_lens, const int32_t* table_starts, const int32_t* block_tables, int64_t count,
                  int32_t* ranks, int64_t capacity, int32_t* out) {
  if (tokens == 0) return;
  const VectorCache<Element, Staged> cache{keys, width};
  const Sequences sequences{sequence_count, query_starts, context_lens, table_starts, block_tables};
  const int64_t longest = *std::max_element(context_lens, context_lens + sequence_count);
  const int64_t spans = ceil_div(std::max<int64_t>(longest, 1), kSpan), stride = spans * kSpan;
  const int64_t at_once = std::max<int64_t>(1, capacity / stride);
  for (int64_t first = 0; first < tokens; first += at_once) {
    const int64_t height = std::min(at_once, tokens - first);
    pool.for_each(longest > count ? height * spans : 0, [&](int64_t chunk) {
      const int64_t t = first + chunk / spans, begin = chunk % spans * kSpan, reach = sequences.reach(t);
      if (reach <= count || reach <= begin) return;
      const int32_t* const table = sequences.table(t);
      const int64_t length = std::min(kSpan, reach - begin);
      const SpanSlots span(length, [&](int64_t i) { return slot_at(table, begin + i); });
      rank_span(cache, span, length, queries + t * heads * width, weights + t * heads, heads, ranks + chunk * kSpan);
    });
    for_each_row(pool, height, std::max(longest, count), [&](int64_t i) {
      const int32_t* const table = sequences.table(first + i);
      const int64_t reach = sequences.reach(first + i);
      int32_t* const to = out + (first + i) * count;
      if (reach > count) return keep_best(ranks + i * stride, reach, table, count, to);
      for (int64_t position = 0; position < count; ++position) {
        to[position] = position < reach ? slot_at(table, position) : -1;
      }
    });
  }
}

}  // namespace
}  // namespace phalanx
