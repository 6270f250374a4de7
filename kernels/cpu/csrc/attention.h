// Causal attention of the queries in qkv [tokens, heads + 2 * kv_heads, head_size] over a cache laid out as in
// cache.h -> out [tokens, heads, head_size].
//
// A tile is up to six (token, head) pairs of one sequence that share a KV head. It walks the context in spans that
// start at multiples of kSpan, with a running softmax. A score sums over the head in order, an output sums over
// positions in order, and a position that only other rows of the tile can see adds an exact zero. So a token gets the
// same bits in a decode as in any chunk of a prefill.
//
// With bfloat16 dot products, queries and softmax weights are rounded to bfloat16. An E4M3 cache is always
// multiplied in float32, and its scales apply to finished sums. A prefill is limited by arithmetic, and a decode by
// memory bandwidth, or with E4M3 by widening.
#pragma once

#include "activation.h"
#include "cache.h"
#include "tile.h"

namespace phalanx {
namespace {

constexpr int64_t kSpan = 256;
constexpr float kToBaseTwo = 1.44269504f;
constexpr int kAttentionRows = std::min(kTileRows, 6);
// A sequence with no more new tokens than this is taken to find nothing of its context in the processor's caches.
constexpr int64_t kLongestDecode = 16;
// How many blocks ahead it prefetches keys.
constexpr int kKeyLead = std::max(kAttentionPanels, 2);

// One KV head of one sequence.
template <class Element>
struct Context {
  const Cache<Element>& cache;
  const int32_t* table;
  int64_t head;

  const Element* keys(uint64_t position) const { return cache.keys(table[position / kBlock], head); }
  const Element* values(uint64_t position) const { return cache.values(table[position / kBlock], head); }
};

// Positions whose keys will be scored next.
template <class Element>
struct Next {
  Context<Element> context;
  int64_t begin, end;

  // A span's worth of blocks of keys. If there are fewer, the last repeats.
  void list(const Element** blocks) const {
    for (int64_t i = 0; i < kSpan / kBlock; ++i) blocks[i] = context.keys(std::min(begin + i * kBlock, end - 1));
  }
};

// One token's head.
struct Query {
  const float* in;
  float* out;
  int64_t begin, end;  // the positions it sees
  float peak = std::numeric_limits<float>::lowest();
  float mass = 0;  // the sum so far of 2^(score - peak)
};

// scores [Rows, kSpan] = queries [Rows, padded_size] @ the keys of some blocks. A cold tile prefetches what follows:
// blocks are scattered, so the processor cannot guess that. Inlined in a loop, GCC would keep the sums in memory.
template <int Rows, bool Cold, class Element>
__attribute__((noinline)) void score_blocks(const Input<Element>* queries, const Element* const* keys,
                                            int64_t head_size, int64_t padded_size, float* scores) {
  constexpr int kPanels = kAttentionPanels;
  const Element* step = keys[0];
  int64_t apart[kPanels], next[kPanels];
  PHALANX_UNROLL for (int p = 0; p < kPanels; ++p) apart[p] = keys[p] - step, next[p] = keys[p + kKeyLead] - step;
  Tile<Rows, kPanels> tile;
  tile.clear();
  const Input<Element>* const end = queries + head_size;
  do {
    PHALANX_UNROLL for (int p = 0; p < (Cold ? kPanels : 0); ++p) {
      __builtin_prefetch(step + next[p]);
      // These blocks' values.
      __builtin_prefetch(step + apart[p] + kBlock * padded_size, 0, 2);
    }
    tile.add(queries, padded_size, step, apart);
    step += kStep;
  } while ((queries += 2) < end);
  tile.store_to(scores, kSpan);
}

// Fills scores [Rows, kSpan] for the blocks that overlap positions [begin, end).
template <int Rows, bool Cold, class Element>
void score(const Context<Element>& context, const Input<Element>* queries, int64_t begin, int64_t end, float* scores) {
  constexpr int64_t kPanels = kAttentionPanels;
  const int64_t span = begin / kSpan * kSpan, head_size = context.cache.head_size;
  const int64_t first = (begin - span) / (kPanels * kBlock) * kPanels;
  const int64_t last = ceil_div(end - span, kPanels * kBlock) * kPanels;
  // A block outside the range may not exist, so its neighbour is scored in its place.
  const Element* keys[kSpan / kBlock + kKeyLead];
  for (int64_t b = first; b < last + kKeyLead; ++b) {
    keys[b] = context.keys(std::clamp(span + b * kBlock, begin, end - 1));
  }
  for (int64_t b = first; b < last; b += kPanels) {
    score_blocks<Rows, Cold>(queries, keys + b, head_size, context.cache.padded_size, scores + b * kBlock);
  }
}

// Replaces each x <= 0 with 2^x, to a few units in the last place. Exactly 1 at 0 and 0 from -127 down; NaN stays NaN.
// Several at once, because one is a chain that is too long for the processor to overlap with the next.
template <int Count>
PHALANX_INLINE void exponentiate(Vec (&x)[Count]) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  // Fitted to the least relative error on [-0.5, 0.5].
  constexpr float kSeries[] = {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
  Vec rounded[Count], series[Count];
  PHALANX_UNROLL for (int v = 0; v < Count; ++v) {
    x[v] = larger(splat(-127), x[v]);
    rounded[v] = x[v] + kRounder;
    series[v] = splat(kSeries[0]);
  }
  PHALANX_UNROLL for (int v = 0; v < Count; ++v) x[v] -= rounded[v] - kRounder;
  PHALANX_UNROLL for (int i = 1; i < 6; ++i) {
    PHALANX_UNROLL for (int v = 0; v < Count; ++v) series[v] = multiply_add(series[v], x[v], splat(kSeries[i]));
  }
  PHALANX_UNROLL for (int v = 0; v < Count; ++v) x[v] = series[v] * Vec(Bits(rounded[v]) << 23);
}

// Turns Count vectors of scores into weights, which it adds to `mass` in order.
template <int Count, class Weight>
PHALANX_INLINE void weigh(const float* scores, float scale, float peak, Weight* to, Vec& mass) {
  Vec weights[Count];
  PHALANX_UNROLL for (int v = 0; v < Count; ++v) weights[v] = load(scores + v * kLanes) * scale - peak;
  exponentiate(weights);
  PHALANX_UNROLL for (int v = 0; v < Count; ++v) {
    store(to + v * kLanes, weights[v]);
    mass += weights[v];
  }
}

// Turns a row's scores for positions [begin, end) of a span into weights, and rescales its sums to the new peak.
// Scores, and the cap, are not yet scaled: a query that was scaled first would be rounded even if it is a bfloat16.
template <class Weight>
void soften(Query& query, int64_t begin, int64_t end, float* scores, Weight* weights, float* sums,
            int64_t padded_size, float scale, float cap) {
  const int64_t span = begin / kSpan * kSpan;
  const int64_t first = (begin - span) / kBlock * kBlock, last = ceil_div(end - span, kBlock) * kBlock;
  for (int64_t i = first; cap && i < last; i += kLanes) store(scores + i, capped(load(scores + i), cap));
  // Overwritten, because an unused slot may have scored NaN.
  for (int64_t i = first; i < std::min(query.begin - span, last); ++i) scores[i] = -kInfinity;
  for (int64_t i = std::max(query.end - span, first); i < last; ++i) scores[i] = -kInfinity;

  Vec low = splat(-kInfinity), high = low;
  int64_t i = first;
  for (; i + 2 * kLanes <= last; i += 2 * kLanes) {
    low = larger(load(scores + i), low);
    high = larger(load(scores + i + kLanes), high);
  }
  if (i < last) low = larger(load(scores + i), low);
  const float peak = std::max(query.peak, largest_lane(larger(low, high)) * scale);
  Vec mass{};
  for (i = first; i + 4 * kLanes <= last; i += 4 * kLanes) weigh<4>(scores + i, scale, peak, weights + i, mass);
  for (; i < last; i += kBlock) weigh<kVectors>(scores + i, scale, peak, weights + i, mass);
  if (peak != query.peak) {
    Vec decay[] = {splat(query.peak - peak)};
    exponentiate(decay);
    for (int64_t d = 0; d < padded_size; d += kLanes) store(sums + d, load(sums + d) * decay[0]);
    query.mass *= decay[0][0];
    query.peak = peak;
  }
  query.mass += sum_lanes(mass);
}

// sums [Rows, padded_size] += weights [Rows, kSpan] @ the values at offsets [begin, end) of a span, for the Panels
// panels from element d of the head. `steps` has the first panel's step for each two offsets.
template <int Rows, int Panels, class Element>
__attribute__((noinline)) void mix_panels(const Input<Element>* weights, const Element* const* steps,
                                          const Element* const* upcoming, uint64_t begin, uint64_t end, int64_t d,
                                          float* sums, int64_t padded_size) {
  int64_t apart[Panels];
  PHALANX_UNROLL for (int p = 0; p < Panels; ++p) apart[p] = p * kValuePanel;
  const int64_t first = d * kBlock;
  Tile<Rows, Panels> tile;
  tile.load_from(sums + d, padded_size);
  uint64_t i = begin / 2;
  if (begin % 2) tile.template add<kSecond>(weights + 2 * i, kSpan, steps[i] + first, apart), ++i;
  for (; upcoming && i < end / 2; ++i) {
    const Element* ahead = upcoming[2 * i / kBlock] + i % (kBlock / 2) * kStep + first;
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + apart[p], 0, 2);
    tile.add(weights + 2 * i, kSpan, steps[i] + first, apart);
  }
  for (; i < end / 2; ++i) tile.add(weights + 2 * i, kSpan, steps[i] + first, apart);
  if (end % 2) tile.template add<kFirst>(weights + 2 * i, kSpan, steps[i] + first, apart);
  tile.store_to(sums + d, padded_size);
}

// sums [Rows, padded_size] += weights [Rows, kSpan] @ the values at positions [begin, end).
template <int Rows, class Element>
void mix(const Context<Element>& context, const Input<Element>* weights, int64_t begin, int64_t end,
         const Element* const* upcoming, float* sums) {
  const int64_t padded_size = context.cache.padded_size, span = begin / kSpan * kSpan;
  // Looked up first so that the product is one flat loop. In a loop over blocks, GCC keeps the sums in memory.
  const Element* steps[kSpan / 2];
  for (int64_t i = (begin - span) / kBlock * kBlock; i < end - span; i += kBlock) {
    const Element* block = context.values(span + i);
    PHALANX_UNROLL for (int step = 0; step < kBlock / 2; ++step) steps[i / 2 + step] = block + step * kStep;
  }
  for (int64_t d = 0; d < padded_size; d += kAttentionPanels * kPanelRows) {
    with_count<kAttentionPanels>(std::min<int64_t>(kAttentionPanels, (padded_size - d) / kPanelRows), [&](auto panels) {
      mix_panels<Rows, panels()>(weights, steps, upcoming, begin - span, end - span, d, sums, padded_size);
    });
  }
}

// The rows are in order of position. `next` is for a tile that finds nothing in the processor's caches.
template <int Rows, class Element>
void attend(const Context<Element>& context, Query* rows, float scale, float value_scale, float cap,
            const Next<Element>* next) {
  using Factor = Input<Element>;
  const int64_t head_size = context.cache.head_size, padded_size = context.cache.padded_size;
  alignas(kCacheLine) float scores[Rows * kSpan];
  alignas(kCacheLine) Factor weights[Rows * kSpan];
  const int64_t sums_bytes = Rows * padded_size * sizeof(float);
  float* sums = static_cast<float*>(__builtin_alloca_with_align(2 * sums_bytes, 8 * kCacheLine));
  Factor* queries = reinterpret_cast<Factor*>(sums + Rows * padded_size);
  std::memset(sums, 0, sums_bytes);
  for (int r = 0; r < Rows; ++r) {
    for (int64_t d = 0; d < head_size; d += kLanes) {
      store(queries + r * padded_size + d, load(rows[r].in + d, head_size - d));
    }
  }
  for (int64_t begin = rows[0].begin, end; begin < rows[Rows - 1].end; begin = end) {
    end = std::min((begin / kSpan + 1) * kSpan, rows[Rows - 1].end);
    (next ? score<Rows, true, Element> : score<Rows, false, Element>)(context, queries, begin, end, scores);
    for (int r = 0; r < Rows; ++r) {
      soften(rows[r], begin, end, scores + r * kSpan, weights + r * kSpan, sums + r * padded_size, padded_size,
             scale * kToBaseTwo, cap / scale);
    }
    const Element* upcoming[kSpan / kBlock];
    if (next) (end < rows[Rows - 1].end ? Next<Element>{context, end, rows[Rows - 1].end} : *next).list(upcoming);
    mix<Rows>(context, weights, begin, end, next ? upcoming : nullptr, sums);
  }
  for (int r = 0; r < Rows; ++r) {
    const float share = value_scale / rows[r].mass;
    for (int64_t d = 0; d < head_size; d += kLanes) {
      store(rows[r].out + d, load(sums + r * padded_size + d) * share, head_size - d);
    }
  }
}

template <class Element>
void attention(Pool& pool, const float* qkv, int64_t tokens, int64_t heads, Element* cache_data, int64_t kv_heads,
               int64_t head_size, int64_t block_stride, float key_scale, float value_scale, int64_t sequences,
               const int32_t* query_starts, const int32_t* context_lens, const int32_t* table_starts,
               const int32_t* block_tables, float scale, int64_t window, float cap, const float* sinks, float* out) {
  const Cache<Element> cache{cache_data, kv_heads, head_size, block_stride};
  scale *= key_scale * kUnit<Element>, value_scale *= kUnit<Element>;
  const int64_t group = heads / kv_heads;
  // A chunk is one token and KV head, and computes the tiles that start in it, which may be none.
  pool.for_each(kv_heads * tokens, [&](int64_t chunk) {
    const int64_t kv_head = chunk / tokens, token = chunk % tokens;
    const int64_t s = std::upper_bound(query_starts + 1, query_starts + sequences, token) - (query_starts + 1);
    const int64_t first_token = query_starts[s], length = query_starts[s + 1] - first_token;
    const Context<Element> context{cache, block_tables + table_starts[s], kv_head};
    const int64_t first_pair = (token - first_token) * group, end_pair = std::min(first_pair + group, length * group);
    // A decode finds nothing in the processor's caches. This thread's next chunk is most likely the next sequence.
    const int64_t after = (s + 1) % sequences, after_end = context_lens[after];
    const Next<Element> next{{cache, block_tables + table_starts[after], std::min(kv_head + !after, kv_heads - 1)},
                             window ? std::max<int64_t>(0, after_end - window) : 0, after_end};
    const Next<Element>* wanted = length <= kLongestDecode && token == first_token && after_end > 0 ? &next : nullptr;

    const int64_t first_tile = ceil_div(first_pair, kAttentionRows);
    for (int64_t pair = first_tile * kAttentionRows; pair < end_pair; pair += kAttentionRows) {
      const int64_t height = std::min<int64_t>(kAttentionRows, length * group - pair);
      Query rows[kAttentionRows];
      for (int64_t r = 0; r < height; ++r) {
        const int64_t i = (pair + r) / group, t = first_token + i, head = kv_head * group + (pair + r) % group;
        rows[r].in = qkv + (t * (heads + 2 * kv_heads) + head) * head_size;
        rows[r].out = out + (t * heads + head) * head_size;
        rows[r].end = context_lens[s] - length + i + 1;
        rows[r].begin = window ? std::max<int64_t>(0, rows[r].end - window) : 0;
        if (sinks) rows[r].peak = sinks[head] * kToBaseTwo, rows[r].mass = 1;
      }
      with_count<kAttentionRows>(height, [&](auto count) {
        attend<count()>(context, rows, scale, value_scale, cap, wanted);
      });
    }
  });
}

}  // namespace
}  // namespace phalanx
