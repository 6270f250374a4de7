// Chooses each token's experts, and adds up their outputs. See kernels/experts.py.
//
// A softmax sums in order of expert, and a token's outputs are added in the order of its choices. Limited by latency.
#pragma once

#include "activation.h"
#include "tile.h"

namespace phalanx {
namespace {

enum Scoring : int64_t { kChosen, kAll, kSigmoid };

// The `choices` best of [0, count), by falling score, and among equals by index.
template <class Score>
void find_best(int64_t count, int64_t choices, const Score& score, int32_t* best) {
  for (int64_t e = 0; e < count; ++e) {
    int64_t j = std::min(e, choices);
    for (; j > 0 && score(e) > score(best[j - 1]); --j) {
      if (j < choices) best[j] = best[j - 1];
    }
    if (j < choices) best[j] = e;
  }
}

inline void sort_choices(const int32_t* experts, int64_t total, int64_t count, int32_t* order, int32_t* starts) {
  std::fill_n(starts, count + 1, 0);
  for (int64_t i = 0; i < total; ++i) ++starts[experts[i]];
  for (int64_t e = 0; e < count; ++e) starts[e + 1] += starts[e];
  for (int64_t i = total; i-- > 0;) order[--starts[experts[i]]] = i;
}

inline void choose(const float* logits, int64_t count, int64_t choices, int64_t scoring, int32_t* experts,
                   float* weights) {
  const auto logit = [&](int64_t e) { return logits[e] == logits[e] ? logits[e] : -kInfinity; };
  const auto share = [&](int64_t e) { return exp_nonpositive(splat(logit(e) - logit(experts[0])))[0]; };
  find_best(count, choices, logit, experts);
  float total = 0;
  for (int64_t i = 0; i < (scoring == kAll ? count : choices); ++i) total += share(scoring == kAll ? i : experts[i]);
  for (int64_t j = 0; j < choices; ++j) {
    weights[j] = scoring == kSigmoid ? sigmoid(splat(logit(experts[j])))[0] : share(experts[j]) / total;
  }
}

void scale_choices(Pool&, const int32_t* experts, int64_t choices, const float* scales, float* weights) {
  for (int64_t i = 0; i < choices; ++i) weights[i] *= scales[experts[i]];
}

void route(Pool& pool, const float* logits, int64_t tokens, int64_t count, int64_t choices, int64_t scoring,
           int32_t* experts, float* weights, int32_t* order, int32_t* starts) {
  for_each_row(pool, tokens, 16 * count, [&](int64_t t) {
    choose(logits + t * count, count, choices, scoring, experts + t * choices, weights + t * choices);
  });
  sort_choices(experts, tokens * choices, count, order, starts);
}

// Gives the scores of all but the best `kept` groups of `size` experts minus infinity.
inline void drop_groups(float* scores, int64_t groups, int64_t size, int64_t kept) {
  float* const totals = static_cast<float*>(__builtin_alloca(groups * sizeof(float)));
  int32_t* const ranked = static_cast<int32_t*>(__builtin_alloca(groups * sizeof(int32_t)));
  for (int64_t g = 0; g < groups; ++g) {
    const float* const own = scores + g * size;
    int32_t best[2];
    find_best(size, 2, [&](int64_t e) { return own[e]; }, best);
    totals[g] = size > 1 ? own[best[0]] + own[best[1]] : own[0];
  }
  find_best(groups, groups, [&](int64_t g) { return totals[g]; }, ranked);
  for (int64_t i = kept; i < groups; ++i) std::fill_n(scores + ranked[i] * size, size, -kInfinity);
}

// As BiasedScoring says. A token's weights are summed in the order of its choices.
void route_biased(Pool& pool, const float* logits, int64_t tokens, int64_t count, int64_t choices, const float* bias,
                  int64_t groups, int64_t kept_groups, int64_t renormalises, float factor, int32_t* experts,
                  float* weights, int32_t* order, int32_t* starts) {
  for_each_row(pool, tokens, 16 * count, [&](int64_t t) {
    float* const sigmoids = static_cast<float*>(__builtin_alloca(2 * count * sizeof(float)));
    float* const scores = sigmoids + count;
    for (int64_t e = 0; e < count; e += kLanes) {
      const Vec values = sigmoid(larger(load(logits + t * count + e, count - e), splat(-kInfinity)));
      store(sigmoids + e, values, count - e);
      store(scores + e, values + load(bias + e, count - e), count - e);
    }
    if (kept_groups < groups) drop_groups(scores, groups, count / groups, kept_groups);
    int32_t* const chosen = experts + t * choices;
    find_best(count, choices, [&](int64_t e) { return scores[e]; }, chosen);
    float total = 0;
    for (int64_t j = 0; j < choices; ++j) total += sigmoids[chosen[j]];
    const float divisor = renormalises ? total + 1e-20f : 1;
    for (int64_t j = 0; j < choices; ++j) weights[t * choices + j] = sigmoids[chosen[j]] / divisor * factor;
  });
  sort_choices(experts, tokens * choices, count, order, starts);
}

// out [tokens, rows] = x [tokens, columns] @ matrix.T, for a router's plain float32 matrix. An output is summed by lane
// and then across lanes.
void float_linear(Pool& pool, const float* x, int64_t tokens, const float* matrix, int64_t rows, int64_t columns,
                  float* out) {
  constexpr int kTokens = 3, kRows = 4;
  const int64_t parts = ceil_div(rows, kRows);
  pool.for_each(ceil_div(tokens, kTokens) * parts, [&](int64_t chunk) {
    const int64_t token = chunk / parts * kTokens, row = chunk % parts * kRows;
    with_count<kTokens>(std::min<int64_t>(kTokens, tokens - token), [&](auto height) {
      constexpr int kHeight = height();
      Vec sums[kHeight][kRows] = {};
      const auto add = [&](int64_t k, int64_t left) __attribute__((always_inline)) {
        PHALANX_UNROLL for (int r = 0; r < kRows; ++r) {
          // Past the last row, that row is repeated and its sums are dropped.
          const Vec weights = load(matrix + std::min(row + r, rows - 1) * columns + k, left);
          PHALANX_UNROLL for (int t = 0; t < kHeight; ++t) {
            sums[t][r] = multiply_add(load(x + (token + t) * columns + k, left), weights, sums[t][r]);
          }
        }
      };
      int64_t k = 0;
      for (; k + kLanes <= columns; k += kLanes) add(k, kLanes);
      if (k < columns) add(k, columns - k);
      PHALANX_UNROLL for (int t = 0; t < kHeight; ++t) {
        PHALANX_UNROLL for (int r = 0; r < kRows; ++r) {
          if (row + r < rows) out[(token + t) * rows + row + r] = sum_lanes(sums[t][r]);
        }
      }
    });
  });
}

// x [tokens * choices, width] -> out [tokens, width]
void mix_experts(Pool& pool, const float* x, const float* weights, int64_t tokens, int64_t choices, int64_t width,
                 float* out) {
  for_each_row(pool, tokens, choices * width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum{};
      for (int64_t row = t * choices; row < (t + 1) * choices; ++row) {
        sum = multiply_add(splat(weights[row]), load(x + row * width + i, width - i), sum);
      }
      store(out + t * width + i, sum, width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
