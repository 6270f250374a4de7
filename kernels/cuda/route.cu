// Each token's experts and their weights, as kernels/experts.py defines them.
//
// Shapes:  logits is contiguous [T, count]; experts and weights are [T, choices].
// Launch:  grid.x is T, with one warp.
// Order:   each lane sums its experts in float32, in ascending order, and a fixed tree joins the lanes. Chosen experts
//          are summed in the order of their choice.
// Speed:   launch latency.
#include "ranking.cuh"

enum Scoring { CHOSEN, ALL, SIGMOID };

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    route(int* experts, float* weights, const Scalar* logits, i64 count, i64 choices, i64 scoring) {
  logits += blockIdx.x * count, experts += blockIdx.x * choices, weights += blockIdx.x * choices;
  u64 last = ABOVE_ALL_RANKS;
  float peak = 0, total = 0;
#pragma unroll 1
  for (int j = 0; j < choices; ++j) {
    last = next_rank(logits, count, last);
    const int expert = index_of(last);
    const float logit = score_at(logits, expert);
    peak = j ? peak : logit;
    const float weight = scoring == SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - peak);
    total += weight;
    if (threadIdx.x == 0) experts[j] = expert, weights[j] = weight;
  }
  if (scoring == ALL) {
    total = 0;
#pragma unroll 1
    for (int e = threadIdx.x; e < count; e += WARP) total += expf(score_at(logits, e) - peak);
    total = warp_reduce(total, [](float a, float b) { return a + b; });
  }
#pragma unroll 1
  for (int j = 0; threadIdx.x == 0 && scoring != SIGMOID && j < choices; ++j) weights[j] /= total;
}
