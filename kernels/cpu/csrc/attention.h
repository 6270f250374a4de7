// Causal attention of the queries in qkv [tokens, heads + 2 * kv_heads, head_size] over a cache laid out as in
// cache.h -> out [tokens, heads * head_size], which is an Operand.
//
// A tile is up to six (token, head) pairs of one sequence that share a KV head. It walks the context in spans that
// start at multiples of kSpan, with a running softmax. A score sums over the head in order, an output sums over
// positions in order, and a position that only other rows of the tile can see adds an exact zero. So a token gets the
// same bits in a decode as in any chunk of a prefill. A thread takes several tiles through each span together, so that
// a long context is read from memory once for them all.
//
// With bfloat16 dot products, queries and softmax weights are rounded to bfloat16. An E4M3 cache is always
// multiplied in float32, and its scales apply to finished sums. A prefill is limited by arithmetic, and a decode by
// memory bandwidth, or with E4M3 by widening.
#pragma once

#include "activation.h"
#include "cache.h"
#include "operand.h"

namespace phalanx {
namespace {

constexpr int64_t kSpan = 256;
constexpr float kToBaseTwo = 1.44269504f;
constexpr int kAttentionRows = std::min(kTileRows, 6);
constexpr int kTilesTogether = 8;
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
  int64_t out;         // its index in the output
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

// Turns a tile's scores for positions [begin, end) of a span into weights, and rescales its sums to the new peaks.
// Scores, and the cap, are not yet scaled: a query that was scaled first would be rounded even if it is a bfloat16.
// Each stage ends in a long chain, so it goes through all the rows before the next stage needs its result.
template <class Weight>
void soften(Query* rows, int64_t height, int64_t begin, int64_t end, float* scores, Weight* weights, float* sums,
            int64_t padded_size, float scale, float cap) {
  const int64_t span = begin / kSpan * kSpan;
  const int64_t first = (begin - span) / kBlock * kBlock, last = ceil_div(end - span, kBlock) * kBlock;
  for (int64_t r = 0; r < height; ++r) {
    float* const row = scores + r * kSpan;
    for (int64_t i = first; cap && i < last; i += kLanes) store(row + i, capped(load(row + i), cap));
    // Overwritten, because an unused slot may have scored NaN.
    for (int64_t i = first; i < std::min(rows[r].begin - span, last); ++i) row[i] = -kInfinity;
    for (int64_t i = std::max(rows[r].end - span, first); i < last; ++i) row[i] = -kInfinity;
  }
  Vec lanes[kAttentionRows];
  for (int64_t r = 0; r < height; ++r) {
    const float* const row = scores + r * kSpan;
    Vec low = splat(-kInfinity), high = low;
    int64_t i = first;
    for (; i + 2 * kLanes <= last; i += 2 * kLanes) {
      low = larger(load(row + i), low);
      high = larger(load(row + i + kLanes), high);
    }
    if (i < last) low = larger(load(row + i), low);
    lanes[r] = larger(low, high);
  }
  float decays[ceil_div(kAttentionRows, kLanes) * kLanes] = {};
  for (int64_t r = 0; r < height; ++r) {
    const float peak = std::max(rows[r].peak, largest_lane(lanes[r]) * scale);
    decays[r] = rows[r].peak - peak, rows[r].peak = peak;
  }
  for (int64_t r = 0; r < height; ++r, scores += kSpan, weights += kSpan) {
    const float peak = rows[r].peak;
    Vec mass{};
    int64_t i = first;
    for (; i + 4 * kLanes <= last; i += 4 * kLanes) weigh<4>(scores + i, scale, peak, weights + i, mass);
    for (; i < last; i += kBlock) weigh<kVectors>(scores + i, scale, peak, weights + i, mass);
    lanes[r] = mass;
  }
  for (int64_t r = 0; r < height; r += kLanes) {
    Vec decay[] = {load(decays + r)};
    exponentiate(decay);
    store(decays + r, decay[0]);
  }
  for (int64_t r = 0; r < height; ++r, sums += padded_size) {
    const float decay = decays[r];
    for (int64_t d = 0; d < padded_size; d += kLanes) store(sums + d, load(sums + d) * decay);
    rows[r].mass = rows[r].mass * decay + sum_lanes(lanes[r]);
  }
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

// The rows are in order of position. `next` is for rows that find nothing in the processor's caches.
template <class Element>
void attend(const Context<Element>& context, Query* rows, int64_t count, float scale, float value_scale, float cap,
            const Next<Element>* next, const Operand out) {
  using Factor = Input<Element>;
  const int64_t head_size = context.cache.head_size, padded_size = context.cache.padded_size;
  alignas(kCacheLine) float scores[kAttentionRows * kSpan];
  alignas(kCacheLine) Factor weights[kAttentionRows * kSpan];
  const int64_t sums_bytes = count * padded_size * sizeof(float), last = rows[count - 1].end;
  float* sums = static_cast<float*>(__builtin_alloca_with_align(2 * sums_bytes, 8 * kCacheLine));
  Factor* queries = reinterpret_cast<Factor*>(sums + count * padded_size);
  // The rows are far apart, so the processor does not fetch them ahead.
  for (int64_t r = 0; r < count; ++r) {
    for (int64_t d = 0; d < head_size; d += kLineFloats) {
      __builtin_prefetch(rows[r].in + d);
      out.prefetch(rows[r].out + d);
    }
  }
  std::memset(sums, 0, sums_bytes);
  for (int64_t r = 0; r < count; ++r) {
    for (int64_t d = 0; d < head_size; d += kLanes) {
      store(queries + r * padded_size + d, load(rows[r].in + d, head_size - d));
    }
  }
  for (int64_t span = rows[0].begin / kSpan * kSpan; span < last; span += kSpan) {
    const Element* upcoming[kSpan / kBlock];
    if (next) (span + kSpan < last ? Next<Element>{context, span + kSpan, last} : *next).list(upcoming);
    bool is_cold = next;
    for (int64_t r = 0; r < count; r += kAttentionRows) {
      const int64_t height = std::min<int64_t>(kAttentionRows, count - r);
      const int64_t begin = std::max(span, rows[r].begin), end = std::min(span + kSpan, rows[r + height - 1].end);
      if (begin >= end) continue;
      with_count<kAttentionRows>(height, [&](auto tile_rows) {
        constexpr int Rows = tile_rows();
        const auto score_span = is_cold ? score<Rows, true, Element> : score<Rows, false, Element>;
        score_span(context, queries + r * padded_size, begin, end, scores);
        soften(rows + r, Rows, begin, end, scores, weights, sums + r * padded_size, padded_size, scale * kToBaseTwo,
               cap / scale);
        mix<Rows>(context, weights, begin, end, is_cold ? upcoming : nullptr, sums + r * padded_size);
      });
      is_cold = false;
    }
  }
  for (int64_t r = 0; r < count; ++r) {
    const float share = value_scale / rows[r].mass;
    for (int64_t d = 0; d < head_size; d += kLanes) {
      out.put(rows[r].out + d, load(sums + r * padded_size + d) * share, head_size - d);
    }
  }
}

template <class Element>
void attention(Pool& pool, const float* qkv, int64_t tokens, int64_t heads, Element* cache_data, int64_t kv_heads,
               int64_t head_size, int64_t block_stride, float key_scale, float value_scale, int64_t sequences,
               const int32_t* query_starts, const int32_t* context_lens, const int32_t* table_starts,
               const int32_t* block_tables, float scale, int64_t window, float cap, const float* sinks,
               int64_t out_stride, int64_t is_rounded, char* out) {
  const Cache<Element> cache{cache_data, kv_heads, head_size, block_stride};
  scale *= key_scale * kUnit<Element>, value_scale *= kUnit<Element>;
  const int64_t group = heads / kv_heads;
  // A chunk is some tiles of one sequence and KV head: at least one token's, and few enough to keep all threads busy.
  const int64_t spare_tiles = tokens * heads / kAttentionRows / (8 * pool.threads());
  const int64_t most_pairs =
      kAttentionRows * std::min<int64_t>(std::max(spare_tiles, ceil_div(group, kAttentionRows)), kTilesTogether);
  int32_t* const chunk_starts = static_cast<int32_t*>(__builtin_alloca((sequences + 1) * sizeof(int32_t)));
  chunk_starts[0] = 0;
  for (int64_t s = 0; s < sequences; ++s) {
    chunk_starts[s + 1] = chunk_starts[s] + ceil_div((query_starts[s + 1] - query_starts[s]) * group, most_pairs);
  }
  const int64_t chunks = chunk_starts[sequences];
  pool.for_each(kv_heads * chunks, [&](int64_t index) {
    const int64_t kv_head = index / chunks, chunk = index % chunks;
    const int64_t s = std::upper_bound(chunk_starts + 1, chunk_starts + sequences, chunk) - (chunk_starts + 1);
    const int64_t first_token = query_starts[s], length = query_starts[s + 1] - first_token;
    const Context<Element> context{cache, block_tables + table_starts[s], kv_head};
    const int64_t first_pair = (chunk - chunk_starts[s]) * most_pairs;
    const int64_t count = std::min(most_pairs, length * group - first_pair);
    // A decode finds nothing in the processor's caches. This thread's next chunk is most likely the next sequence.
    const int64_t after = (s + 1) % sequences, after_end = context_lens[after];
    const Next<Element> next{{cache, block_tables + table_starts[after], std::min(kv_head + !after, kv_heads - 1)},
                             window ? std::max<int64_t>(0, after_end - window) : 0, after_end};
    const bool is_cold = length <= kLongestDecode && first_pair == 0 && after_end > 0;

    Query rows[kTilesTogether * kAttentionRows];
    for (int64_t r = 0, i = first_pair / group, member = first_pair % group; r < count; ++r) {
      const int64_t t = first_token + i, head = kv_head * group + member, end = context_lens[s] - length + i + 1;
      const float* const in = qkv + (t * (heads + 2 * kv_heads) + head) * head_size;
      rows[r] = {in, t * out_stride + head * head_size, window ? std::max<int64_t>(0, end - window) : 0, end};
      if (sinks) rows[r].peak = sinks[head] * kToBaseTwo, rows[r].mass = 1;
      if (++member == group) member = 0, ++i;
    }
    attend(context, rows, count, scale, value_scale, cap, is_cold ? &next : nullptr, {out, out_stride, is_rounded});
  });
}

}  // namespace
}  // namespace phalanx
