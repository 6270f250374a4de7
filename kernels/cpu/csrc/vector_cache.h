// A cache of one vector for each token, [slots, width], as kernels/latent.py defines it.
//
// Many heads read each vector. So a thread first copies a few blocks' worth of vectors, from whichever slots, to a
// *stage* on its stack that is laid out as in cache.h. The products of attention.h then work on the stage, with the
// same order of sums. Staging rounds nothing.
#pragma once

#include "attention.h"

namespace phalanx {
namespace {

// No sums. Limited by latency.
template <class Element>
void store_vectors(Pool& pool, const float* x, int64_t tokens, const int32_t* slots, Element* cache, int64_t width,
                   float scale) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t d = 0; d < width; d += kLanes) {
      Element rounded[kLanes];
      to_cache(load(x + t * width + d, width - d), scale, rounded);
      std::copy_n(rounded, std::min<int64_t>(kLanes, width - d), cache + slots[t] * width + d);
    }
  });
}

// A step's sequences, as `Layout` in kernels/ops.py has them.
struct Sequences {
  int64_t count;
  const int32_t *query_starts, *context_lens, *table_starts, *block_tables;

  int64_t of(int64_t token) const {
    return std::upper_bound(query_starts + 1, query_starts + count, token) - (query_starts + 1);
  }
  // The positions that a token can see.
  int64_t reach(int64_t token) const {
    const int64_t s = of(token);
    return context_lens[s] - (query_starts[s + 1] - 1 - token);
  }
  const int32_t* table(int64_t token) const { return block_tables + table_starts[of(token)]; }
};

PHALANX_INLINE int32_t slot_at(const int32_t* table, uint64_t position) {
  return table[position / kBlock] * kBlock + position % kBlock;
}

// The slots of a span's first `count` positions. The last repeats, to fill a block and one more to prefetch.
struct SpanSlots {
  int32_t slots[kSpan + kBlock];

  template <class SlotOf>
  SpanSlots(int64_t count, const SlotOf& slot_of) {
    for (int64_t i = 0; i < kSpan + kBlock; ++i) slots[i] = slot_of(std::min(i, count - 1));
  }
};

// Lanes of a and of b in turn, starting at lane `First` of each.
template <int First, size_t... I>
PHALANX_INLINE Bits interleave(Bits a, Bits b, std::index_sequence<I...>) {
  return Bits{(I % 2 ? b : a)[First + I / 2]...};
}

PHALANX_INLINE void transpose(Bits (&rows)[kLanes]) {
  PHALANX_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Bits next[kLanes];
    PHALANX_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>{});
      next[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>{});
    }
    PHALANX_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Staged is float, or BFloat16 where there are dot products of pairs.
template <class Element, class Staged>
struct VectorCache {
  static constexpr bool kIsPaired = sizeof(Staged) == 2;
  // The elements that fill a vector of words.
  static constexpr int kRun = sizeof(Bits) / sizeof(Staged);

  const Element* data;
  int64_t width;

  static PHALANX_INLINE Bits words(const Element* from) {
    if constexpr (std::is_same_v<Element, Staged>) return read<Bits>(from);
#ifdef PHALANX_PAIR_DOTS
    else if constexpr (kIsPaired) return pair_up(widen(from), widen(from + kLanes));
#endif
    else return Bits(widen(from));
  }

  // Points `rows` at a run of each of a block's vectors, from element d. The short end of a vector is copied to `spare`
  // and padded with zeros, because the next slot may hold NaN, or not exist.
  PHALANX_INLINE void find(const int32_t* slots, int64_t d, const Element** rows, Element (*spare)[kRun]) const {
    PHALANX_UNROLL for (int i = 0; i < kBlock; ++i) rows[i] = data + slots[i] * width + d;
    if (__builtin_expect(d + kRun > width, 0)) pad(width - d, rows, spare);
  }

  static __attribute__((noinline)) void pad(int64_t count, const Element** rows, Element (*spare)[kRun]) {
    for (int i = 0; i < kBlock; ++i) {
      std::fill(std::copy_n(rows[i], count, spare[i]), spare[i] + kRun, Element{});
      rows[i] = spare[i];
    }
  }

  // Makes a block's keys of 16 slots, and prefetches the next 16. It may write on into the block's values.
  __attribute__((noinline)) void stage_keys(const int32_t* slots, Staged* keys) const {
    for (int64_t d = 0; d < width; d += kRun) {
      const Element* rows[kBlock];
      Element spare[kBlock][kRun];
      find(slots, d, rows, spare);
      for (int i = 0; d * sizeof(Element) % kCacheLine == 0 && i < kBlock; ++i) {
        __builtin_prefetch(data + slots[kBlock + i] * width + d, 0, 2);
      }
      Bits* const to = reinterpret_cast<Bits*>(keys + d * kPanelRows);
      for (int v = 0; v < kVectors; ++v) {
        Bits square[kLanes];
        PHALANX_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = words(rows[v * kLanes + i]);
        transpose(square);
        PHALANX_UNROLL for (int i = 0; i < kLanes; ++i) write(to + i * kVectors + v, square[i]);
      }
    }
  }

  // Makes a block's values of the first `size` elements in 16 slots. The padding of the last panel may hold anything.
  __attribute__((noinline)) void stage_values(const int32_t* slots, int64_t size, Staged* values) const {
    for (int64_t d = 0; d < size; d += kLanes) {
      const Element* rows[kBlock];
      Element spare[kBlock][kRun];
      find(slots, d, rows, spare);
      Staged* const to = values + d / kPanelRows * kValuePanel + place<Staged>(d % kPanelRows, 0);
      PHALANX_UNROLL for (int i = 0; i < kBlock; i += 1 + kIsPaired) {
        const Bits wide = Bits(widen(rows[i]));
        if constexpr (kIsPaired) write(to + i * kPanelRows, wide >> 16 | Bits(widen(rows[i + 1])));
        else write(to + i * kPanelRows, wide);
      }
    }
  }
};

// A stage holds this many positions of a span at a time, which keeps it in the level 2 cache.
constexpr int64_t kStaged = 4 * kBlock;
constexpr int32_t kStageTable[] = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
static_assert(sizeof kStageTable / sizeof *kStageTable == kSpan / kBlock && kAttentionPanels * kBlock <= kStaged);

constexpr int64_t padded(int64_t size) { return ceil_div(size, kPanelRows) * kPanelRows; }

// Memory on the caller's stack, until its block ends.
#define PHALANX_ON_STACK(Type, count) \
  static_cast<Type*>(__builtin_alloca_with_align((count) * sizeof(Type), 8 * kCacheLine))

// Over 2 * kStaged * padded(size) elements.
template <class Staged>
Cache<Staged> stage_in(Staged* memory, int64_t size) {
  return {memory, 1, size, 2 * kBlock * padded(size)};
}

// Calls body(first row, height as a constant) for tiles that are as even as can be.
template <class Body>
PHALANX_INLINE void for_each_tile(int64_t rows, const Body& body) {
  const int64_t tiles = ceil_div(rows, kAttentionRows);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first = tile * rows / tiles;
    with_count<kAttentionRows>((tile + 1) * rows / tiles - first, [&](auto height) { body(first, height); });
  }
}

template <class Staged>
__attribute__((noinline)) void score_stage(const Cache<Staged>& stage, const Staged* queries, int64_t rows,
                                           int64_t begin, int64_t end, float* scores) {
  const Context<Staged> context{stage, kStageTable, 0};
  for_each_tile(rows, [&](int64_t r, auto height) {
    score<height(), false>(context, queries + r * stage.padded_size, begin, end, scores + r * kSpan);
  });
}

// scores [rows, kSpan] = queries [rows, width] @ the vectors at a span's first `count` slots, in units of kUnit.
template <class Element, class Staged>
void score_span(const VectorCache<Element, Staged>& cache, const SpanSlots& span, int64_t count, const float* queries,
                int64_t rows, float* scores) {
  const int64_t width = cache.width, stride = padded(width);
  Staged* const arranged = PHALANX_ON_STACK(Staged, (rows + 2 * kStaged) * stride + kStep);
  const Cache<Staged> stage = stage_in(arranged + ceil_div(rows * stride, kStep) * kStep, width);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t d = 0; d < width; d += kLanes) {
      store(arranged + r * stride + d, load(queries + r * width + d, width - d));
    }
  }
  for (int64_t begin = 0; begin < count; begin += kStaged) {
    const int64_t end = std::min(begin + kStaged, count);
    for (int64_t i = begin; i < end; i += kBlock) cache.stage_keys(span.slots + i, stage.keys((i - begin) / kBlock, 0));
    score_stage(stage, arranged, rows, begin, end, scores);
  }
}

}  // namespace
}  // namespace phalanx
