// Chooses each token's experts, and adds up their outputs. See kernels/experts.py.
//
// A softmax sums in order of expert, and a token's outputs are added in the order of its choices. Limited by latency.
#pragma once

#include "activation.h"

namespace phalanx {
namespace {

enum Scoring : int64_t { kChosen, kAll, kSigmoid };

inline void choose(const float* logits, int64_t count, int64_t choices, int64_t scoring, int32_t* experts,
                   float* weights) {
  const auto logit = [&](int64_t e) { return logits[e] == logits[e] ? logits[e] : -kInfinity; };
  const auto share = [&](int64_t e) { return exp_nonpositive(splat(logit(e) - logit(experts[0])))[0]; };
  for (int64_t e = 0; e < count; ++e) {
    int64_t j = std::min(e, choices);
    for (; j > 0 && logit(e) > logit(experts[j - 1]); --j) {
      if (j < choices) experts[j] = experts[j - 1];
    }
    if (j < choices) experts[j] = e;
  }
  float total = 0;
  for (int64_t i = 0; i < (scoring == kAll ? count : choices); ++i) total += share(scoring == kAll ? i : experts[i]);
  for (int64_t j = 0; j < choices; ++j) {
    weights[j] = scoring == kSigmoid ? sigmoid(splat(logit(experts[j])))[0] : share(experts[j]) / total;
  }
}

void route(Pool& pool, const float* logits, int64_t tokens, int64_t count, int64_t choices, int64_t scoring,
           int32_t* experts, float* weights, int32_t* order, int32_t* starts) {
  for_each_row(pool, tokens, 16 * count, [&](int64_t t) {
    choose(logits + t * count, count, choices, scoring, experts + t * choices, weights + t * choices);
  });
  std::fill_n(starts, count + 1, 0);
  for (int64_t i = 0; i < tokens * choices; ++i) ++starts[experts[i]];
  for (int64_t e = 0; e < count; ++e) starts[e + 1] += starts[e];
  for (int64_t i = tokens * choices; i-- > 0;) order[--starts[experts[i]]] = i;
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
