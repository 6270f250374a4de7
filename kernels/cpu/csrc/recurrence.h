// Gated DeltaNet and Mamba-2 -> out [tokens, heads, value_size]. A state is [heads, key_size, value_size].
//
// Both are one recurrence. For each token:
//
//   state = decay * state + key^T (gain * value - erasure * (key @ state))
//   result = scale * (query @ state)
//
// Mamba-2 erases nothing. DeltaNet's norms of the query and the key are folded into the four scalars. A product with
// the state sums over its rows in order, and no column depends on another. So a head is cut into strips of columns that
// stay in the level 1 cache over a run of tokens, and one sweep of a strip updates it and takes both products: this
// token's query's, and the next token's key's.
//
// A prefill is limited by multiply_adds. A decode is limited by memory: each state is read once and written once, and
// the next head's is fetched meanwhile.
#pragma once

#include "activation.h"
#include "norm.h"
#include "states.h"

namespace phalanx {
namespace {

// A vector of a strip takes three registers. AVX2 has sixteen.
constexpr int kStripVectors = kLanes == 8 ? 2 : 4, kStripWidth = kStripVectors * kLanes;
// Their queries, keys and results stay in the level 2 cache from one strip to the next.
constexpr int kRunTokens = 32;

// StateHeads in kernels/recurrent.py, and where a head's inputs are.
struct HeadInputs {
  const float *convolved, *projected;
  int64_t count, skipped, per_group, key_size, value_size;  // `skipped` heads of the first group are another rank's
  int64_t scalars_each;
  int64_t keys_width = ceil_div(skipped + count, per_group) * key_size, channels = 2 * keys_width + count * value_size;
  int64_t projected_width = channels + count * (value_size + scalars_each);

  const float* query(int64_t t, int64_t h) const {
    return convolved + t * channels + (skipped + h) / per_group * key_size;
  }
  const float* key(int64_t t, int64_t h) const { return query(t, h) + keys_width; }
  const float* value(int64_t t, int64_t h) const { return convolved + t * channels + 2 * keys_width + h * value_size; }
  const float* gate(int64_t t, int64_t h) const { return projected + t * projected_width + channels + h * value_size; }
  float scalar(int64_t t, int64_t h, int64_t which) const { return gate(t, count)[which * count + h]; }
};

// For each token of a run.
struct Scalars {
  float decays[kRunTokens], gains[kRunTokens], erasures[kRunTokens], scales[kRunTokens];
};

// Some columns of a head's state.
struct StateStrip {
  float* data;
  int64_t stride;
};

// Fetches a state in order, a little with each row of a sweep.
struct Lookahead {
  const char* next;
  bool is_moving;

  template <int Bytes>
  PHALANX_INLINE void fetch() {
    PHALANX_UNROLL for (int i = 0; i < Bytes; i += kCacheLine) __builtin_prefetch(next + i, 0, 2);
    next += is_moving * Bytes;
  }
};

// The sweeps of a strip of Vectors vectors. If Partial it is one vector, of which only `width` lanes exist.
template <bool Erases, int Vectors, bool Partial>
struct Sweeps {
  // A decode sweeps a strip twice if it erases.
  static constexpr int kFetchedBytes = Vectors * sizeof(Vec) / (Erases ? 2 : 1);
  int64_t rows, width;

  PHALANX_INLINE Vec get(const float* at, int v) const { return load(at + v * kLanes, Partial ? width : kLanes); }
  PHALANX_INLINE void put(float* at, int v, Vec x) const { store(at + v * kLanes, x, Partial ? width : kLanes); }

  // recalled = key @ state
  __attribute__((noinline)) Lookahead recall(StateStrip from, const float* key, float* recalled,
                                             Lookahead ahead) const {
    Vec sums[Vectors] = {};
    for (const float* const end = key + rows; key < end; ++key, from.data += from.stride) {
      ahead.fetch<kFetchedBytes>();
      PHALANX_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add(splat(*key), get(from.data, v), sums[v]);
    }
    PHALANX_UNROLL for (int v = 0; v < Vectors; ++v) store(recalled + v * kLanes, sums[v]);
    return ahead;
  }

  // Takes the strip past token i of a run. `recalled` has this token's key @ state, and gets the next key's.
  __attribute__((noinline)) Lookahead advance(StateStrip from, StateStrip to, const Scalars& scalars, int64_t i,
                                              const float* query, const float* key, const float* next_key,
                                              const float* value, float* recalled, float* result,
                                              Lookahead ahead) const {
    Vec added[Vectors], results[Vectors] = {}, sums[Vectors] = {};
    PHALANX_UNROLL for (int v = 0; v < Vectors; ++v) {
      added[v] = get(value, v) * scalars.gains[i];
      if constexpr (Erases) added[v] -= load(recalled + v * kLanes) * scalars.erasures[i];
    }
    const Vec decay = splat(scalars.decays[i]);
    for (int64_t r = 0, end = rows; r < end; ++r, from.data += from.stride, to.data += to.stride) {
      ahead.fetch<kFetchedBytes>();
      const Vec own = splat(key[r]), asked = splat(query[r]), next = splat(next_key[r]);
      PHALANX_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec state = multiply_add(own, added[v], get(from.data, v) * decay);
        put(to.data, v, state);
        results[v] = multiply_add(asked, state, results[v]);
        if constexpr (Erases) sums[v] = multiply_add(next, state, sums[v]);
      }
    }
    PHALANX_UNROLL for (int v = 0; v < Vectors; ++v) {
      put(result, v, results[v] * scalars.scales[i]);
      if constexpr (Erases) store(recalled + v * kLanes, sums[v]);
    }
    return ahead;
  }
};

// Calls body(column, sweeps) for each strip of a head.
template <bool Erases, class Body>
PHALANX_INLINE void for_each_strip(int64_t key_size, int64_t value_size, const Body& body) {
  int64_t column = 0;
  for (; column + kStripWidth <= value_size; column += kStripWidth) {
    body(column, Sweeps<Erases, kStripVectors, false>{key_size, kStripWidth});
  }
  for (; column < value_size; column += kLanes) {
    body(column, Sweeps<Erases, 1, true>{key_size, std::min<int64_t>(kLanes, value_size - column)});
  }
}

// prepare(first token, count, head, scalars) fills a run's scalars, and finish(token, head, result) ends a result.
template <bool Erases, class Prepare, class Finish>
void recur(Pool& pool, const HeadInputs& in, const States& states, float* out, const Prepare& prepare,
           const Finish& finish) {
  const int64_t key_size = in.key_size, value_size = in.value_size, head_size = key_size * value_size;
  const int64_t chunks = states.sequences * in.count, padded = ceil_div(value_size, kLanes) * kLanes;
  pool.for_each(chunks, [&](int64_t chunk) {
    const int64_t s = chunk / in.count, h = chunk % in.count;
    const int64_t begin = states.query_starts[s], end = states.query_starts[s + 1];
    if (begin == end) return;
    // The state after a row that stores none, strip by strip.
    float* const held = static_cast<float*>(__builtin_alloca_with_align((key_size + 1) * padded * 4, 8 * kCacheLine));
    float* const recalled = held + key_size * padded;
    const float* const source = states.source(s, h * head_size);
    if (!source) std::memset(held, 0, key_size * padded * sizeof(float));
    // This thread's next chunk is most likely the next head.
    const int64_t after = std::min(chunk + 1, chunks - 1);
    const float* const upcoming = states.source(after / in.count, after % in.count * head_size);
    Lookahead ahead{reinterpret_cast<const char*>(upcoming ? upcoming : held), false};

    for (int64_t first = begin; first < end; first += kRunTokens) {
      const int64_t count = std::min<int64_t>(kRunTokens, end - first);
      Scalars scalars;
      prepare(first, count, h, scalars);
      for_each_strip<Erases>(key_size, value_size, [&](int64_t column, const auto& sweeps) {
        const auto strip_of = [&](const float* stored) {
          if (stored) return StateStrip{const_cast<float*>(stored) + column, value_size};
          return StateStrip{held + column * key_size, sweeps.width};
        };
        StateStrip from = strip_of(first == begin ? source : states.destination(first - 1, h * head_size));
        const float *query = in.query(first, h), *value = in.value(first, h) + column;
        for (int64_t t = first; t < first + count; ++t, query += in.channels, value += in.channels) {
          const float *const key = query + in.keys_width, *const next_key = t + 1 < end ? key + in.channels : key;
          ahead.is_moving = upcoming && t == begin;
          if (Erases && t == begin) ahead = sweeps.recall(from, key, recalled + column, ahead);
          // The next run's inputs, and this token's gates and results.
          float* const result = out + (t * in.count + h) * value_size + column;
          if (column == 0 && t + kRunTokens < end) {
            prefetch_floats(query + kRunTokens * in.channels, key_size);
            prefetch_floats(key + kRunTokens * in.channels, key_size);
          }
          if (t + kRunTokens < end) prefetch_floats(value + kRunTokens * in.channels, sweeps.width);
          prefetch_floats(in.gate(t, h) + column, sweeps.width);
          prefetch_floats(result, sweeps.width);
          const StateStrip to = strip_of(states.destination(t, h * head_size));
          ahead = sweeps.advance(from, to, scalars, t - first, query, key, next_key, value, recalled + column, result,
                                 ahead);
          from = to;
        }
      });
      for (int64_t t = first; t < first + count; ++t) finish(t, h, out + (t * in.count + h) * value_size);
    }
  });
}

// One of a head's scalars, for up to kLanes tokens from t.
PHALANX_INLINE Vec gather_scalars(const HeadInputs& in, int64_t t, int64_t count, int64_t h, int64_t which) {
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) lanes[i] = in.scalar(t + i, h, which);
  return load(lanes);
}

void delta_rule(Pool& pool, const float* convolved, const float* projected, int64_t heads, int64_t skipped,
                int64_t per_group, int64_t key_size, int64_t value_size, const float* rates, const float* step_biases,
                const float* norm, float eps, float* state_data, int64_t sequences, const int32_t* query_starts,
                const int32_t* sources, const int32_t* stores, float* out) {
  constexpr float kUnitEps = 1e-6f;
  const HeadInputs in{convolved, projected, heads, skipped, per_group, key_size, value_size, 2};
  const auto prepare = [&](int64_t first, int64_t count, int64_t h, Scalars& scalars) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec steps = softplus(gather_scalars(in, first + i, count - i, h, 1) + step_biases[h]);
      store(scalars.decays + i, exp_nonpositive(steps * -rates[h]));
      store(scalars.gains + i, sigmoid(gather_scalars(in, first + i, count - i, h, 0)));
    }
    for (int64_t i = 0; i < count; ++i) {
      const float key_scale = 1 / std::sqrt(sum_squares(in.key(first + i, h), key_size) + kUnitEps);
      scalars.gains[i] *= key_scale;
      scalars.erasures[i] = scalars.gains[i] * key_scale * scalars.decays[i];
      scalars.scales[i] = 1 / std::sqrt((sum_squares(in.query(first + i, h), key_size) + kUnitEps) * key_size);
    }
  };
  const auto finish = [&](int64_t t, int64_t h, float* result) {
    const float scale = 1 / std::sqrt(sum_squares(result, value_size) / value_size + eps);
    for (int64_t i = 0, left = value_size; left > 0; i += kLanes, left -= kLanes) {
      const Vec gate = load(in.gate(t, h) + i, left);
      store(result + i, load(result + i, left) * scale * load(norm + i, left) * (gate * sigmoid(gate)), left);
    }
  };
  const States states{state_data, heads * key_size * value_size, sequences, query_starts, sources, stores};
  recur<true>(pool, in, states, out, prepare, finish);
}

void selective_scan(Pool& pool, const float* convolved, const float* projected, int64_t heads, int64_t skipped,
                    int64_t per_group, int64_t key_size, int64_t value_size, const float* rates,
                    const float* step_biases, const float* skips, float least_step, float most_step, float* state_data,
                    int64_t sequences, const int32_t* query_starts, const int32_t* sources, const int32_t* stores,
                    float* out) {
  const HeadInputs in{convolved, projected, heads, skipped, per_group, key_size, value_size, 1};
  const auto prepare = [&](int64_t first, int64_t count, int64_t h, Scalars& scalars) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec free = softplus(gather_scalars(in, first + i, count - i, h, 0) + step_biases[h]);
      const Vec steps = -larger(splat(-most_step), -larger(splat(least_step), free));
      store(scalars.decays + i, exp_nonpositive(steps * -rates[h]));
      store(scalars.gains + i, steps);
      store(scalars.scales + i, splat(1));
    }
  };
  const auto finish = [&](int64_t t, int64_t h, float* result) {
    for (int64_t i = 0, left = value_size; left > 0; i += kLanes, left -= kLanes) {
      const Vec gate = load(in.gate(t, h) + i, left);
      const Vec sum = multiply_add(load(in.value(t, h) + i, left), splat(skips[h]), load(result + i, left));
      store(result + i, sum * (gate * sigmoid(gate)), left);
    }
  };
  const States states{state_data, heads * key_size * value_size, sequences, query_starts, sources, stores};
  recur<false>(pool, in, states, out, prepare, finish);
}

}  // namespace
}  // namespace phalanx
