// Causal attention of queries [tokens, heads, width] over a cache as in vector_cache.h -> out [tokens, heads, size].
// A vector is the key of every head, and its first `size` elements are the value.
//
// A token's positions, or its selected slots, are cut into spans of kSpan. Each span has a softmax of its own, with
// sums in the order of attention.h, and a row merges its spans in order. One thread may take all of a row's spans, or
// each span may go to another thread, and the bits are the same. A selection of the whole context gives the dense
// bits. Limited by arithmetic, and with few heads by staging.
#pragma once

#include "vector_cache.h"

namespace phalanx {
namespace {

// The most (token, head) pairs that share a stage.
constexpr int64_t kTeamRows = 64;
// A step whose scratch holds fewer spans than this for each row has enough rows to keep the threads busy.
constexpr int64_t kLeastSpread = 3;

// The softmax of some rows over some positions, before the division by its mass.
struct Partials {
  float* data;
  int64_t size, rows;

  // A cache line for each row's peak and mass follows the sums.
  static constexpr int64_t row_floats(int64_t size) { return padded(size) + kPanelRows; }

  float* sums(int64_t r) const { return data + r * padded(size); }
  float& peak(int64_t r) const { return data[rows * padded(size) + r * kPanelRows]; }
  float& mass(int64_t r) const { return (&peak(r))[1]; }

  void clear(int64_t r) const {
    std::fill_n(sums(r), padded(size), 0.f);
    peak(r) = std::numeric_limits<float>::lowest(), mass(r) = 0;
  }

  void merge(int64_t r, const Partials& span) const {
    const float higher = std::max(peak(r), span.peak(r));
    Vec shares[] = {splat(peak(r) - higher), splat(span.peak(r) - higher)};
    exponentiate(shares);
    for (int64_t d = 0; d < size; d += kLanes) {
      store(sums(r) + d, multiply_add(load(span.sums(r) + d), shares[1], load(sums(r) + d) * shares[0]));
    }
    peak(r) = higher, mass(r) = mass(r) * shares[0][0] + span.mass(r) * shares[1][0];
  }

  void finish(int64_t r, float scale, float* out) const {
    const float share = scale / mass(r);
    for (int64_t d = 0; d < size; d += kLanes) store(out + d, load(sums(r) + d) * share, size - d);
  }
};

// Consecutive (token, head) pairs that read the same slots.
struct Team {
  int64_t first, rows;
  int64_t reach;  // of the last row
};

// Which slots each token sees.
struct Sight {
  Sequences sequences;
  const int32_t* selected;  // [tokens, count], or null
  int64_t count, heads;
  int64_t teams_each = ceil_div(heads, kTeamRows);
  int64_t tokens_each = selected ? 1 : std::max<int64_t>(1, kTeamRows / heads);

  int64_t reach(int64_t token) const {
    if (!selected) return sequences.reach(token);
    const int32_t* const slots = selected + token * count;
    return std::partition_point(slots, slots + count, [](int32_t slot) { return slot >= 0; }) - slots;
  }

  // There are teams_each for each token. A team has no rows if an earlier token's team has them.
  Team team(int64_t index) const {
    const int64_t token = index / teams_each, part = index % teams_each, s = sequences.of(token);
    if ((token - sequences.query_starts[s]) % tokens_each) return {};
    const int64_t last = std::min<int64_t>(token + tokens_each, sequences.query_starts[s + 1]) - 1;
    const int64_t first = token * heads + part * heads / teams_each;
    return {first, last * heads + (part + 1) * heads / teams_each - first, reach(last)};
  }

  SpanSlots slots(int64_t token, int64_t begin, int64_t length) const {
    const int32_t* const table = sequences.table(token);
    if (selected) return {length, [&](int64_t i) { return selected[token * count + begin + i]; }};
    return {length, [&](int64_t i) { return slot_at(table, begin + i); }};
  }
};

template <class Staged>
__attribute__((noinline)) void mix_stage(const Cache<Staged>& stage, const Staged* weights, int64_t rows, int64_t begin,
                                         int64_t end, float* sums) {
  const Context<Staged> context{stage, kStageTable, 0};
  for_each_tile(rows, [&](int64_t r, auto height) {
    mix<height(), Staged>(context, weights + r * kSpan, begin, end, nullptr, sums + r * stage.padded_size);
  });
}

// Writes a team's softmax over the span from position `begin` to the rows of `to` from `row`.
template <class Element, class Staged>
__attribute__((noinline)) void attend_span(const VectorCache<Element, Staged>& cache, const Sight& sight,
                                           const Team& team, int64_t begin, const float* queries, float scale,
                                           const Partials& to, int64_t row) {
  const int64_t count = std::min(kSpan, team.reach - begin), last_token = (team.first + team.rows - 1) / sight.heads;
  const SpanSlots span = sight.slots(last_token, begin, count);
  alignas(kCacheLine) float scores[kTeamRows * kSpan];
  alignas(kCacheLine) Staged weights[kTeamRows * kSpan];
  score_span(cache, span, count, queries + team.first * cache.width, team.rows, scores);
  for (int64_t r = 0; r < team.rows; ++r) {
    Query query{nullptr, 0, 0, team.reach - (last_token - (team.first + r) / sight.heads) - begin};
    soften(&query, 1, 0, count, scores + r * kSpan, weights + r * kSpan, nullptr, 0, scale, 0);
    to.clear(row + r);
    to.peak(row + r) = query.peak, to.mass(row + r) = query.mass;
  }
  Staged* const memory = PHALANX_ON_STACK(Staged, 2 * kStaged * padded(to.size));
  const Cache<Staged> stage = stage_in(memory, to.size);
  // Staging skips whole vectors of padding, and a subnormal left there would slow the products down.
  for (int64_t b = 0; to.size % kPanelRows && b < kStaged / kBlock; ++b) {
    std::fill_n(stage.values(b, 0), kBlock * stage.padded_size, Staged{});
  }
  for (int64_t first = 0; first < count; first += kStaged) {
    const int64_t end = std::min(first + kStaged, count);
    for (int64_t i = first; i < end; i += kBlock) {
      cache.stage_values(span.slots + i, to.size, stage.values((i - first) / kBlock, 0));
    }
    mix_stage(stage, weights, team.rows, first, end, to.sums(row));
  }
}

// `scratch` is [scratch_rows, Partials::row_floats(size)].
template <class Element, class Staged>
void latent_attention(Pool& pool, const float* queries, int64_t tokens, int64_t heads, const Element* vectors,
                      int64_t width, float cache_scale, int64_t sequences, const int32_t* query_starts,
                      const int32_t* context_lens, const int32_t* table_starts, const int32_t* block_tables,
                      const int32_t* selected, int64_t count, int64_t size, float scale, float* scratch,
                      int64_t scratch_rows, float* out) {
  if (tokens == 0) return;
  const VectorCache<Element, Staged> cache{vectors, width};
  const Sight sight{{sequences, query_starts, context_lens, table_starts, block_tables}, selected, count, heads};
  const float unit = cache_scale * kUnit<Element>, score_scale = scale * unit * kToBaseTwo;
  const int64_t rows = tokens * heads, teams = tokens * sight.teams_each, floats = Partials::row_floats(size);
  const int64_t spread = scratch_rows / rows - 1;

  if (spread < kLeastSpread) {
    return pool.for_each(teams, [&](int64_t index) {
      const Team team = sight.team(index);
      float* const memory = PHALANX_ON_STACK(float, 2 * kTeamRows * floats);
      const Partials total{memory, size, kTeamRows}, span{memory + kTeamRows * floats, size, kTeamRows};
      for (int64_t r = 0; r < team.rows; ++r) total.clear(r);
      for (int64_t begin = 0; begin < team.reach; begin += kSpan) {
        attend_span(cache, sight, team, begin, queries, score_scale, span, 0);
        for (int64_t r = 0; r < team.rows; ++r) {
          if (begin < sight.reach((team.first + r) / heads)) total.merge(r, span);
        }
      }
      for (int64_t r = 0; r < team.rows; ++r) total.finish(r, unit, out + (team.first + r) * size);
    });
  }

  // Threads share the spans, as many at a time as the scratch holds.
  int64_t longest = 1;
  for (int64_t t = 0; t < tokens; ++t) longest = std::max(longest, sight.reach(t));
  const auto partials = [&](int64_t i) { return Partials{scratch + i * rows * floats, size, rows}; };
  for (int64_t start = 0; start < longest; start += spread * kSpan) {
    const int64_t spans = std::min(spread, ceil_div(longest - start, kSpan));
    pool.for_each(teams * spans, [&](int64_t chunk) {
      const Team team = sight.team(chunk / spans);
      const int64_t i = chunk % spans, begin = start + i * kSpan;
      if (begin < team.reach) attend_span(cache, sight, team, begin, queries, score_scale, partials(1 + i), team.first);
    });
    for_each_row(pool, rows, spans * size, [&](int64_t r) {
      const Partials total = partials(0);
      const int64_t reach = sight.reach(r / heads);
      if (start == 0) total.clear(r);
      for (int64_t i = 0; i < spans && start + i * kSpan < reach; ++i) total.merge(r, partials(1 + i));
      if (start + spans * kSpan >= longest) total.finish(r, unit, out + r * size);
    });
  }
}

}  // namespace
}  // namespace phalanx
