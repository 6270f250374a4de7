// Each token's experts and their weights, as `BiasedScoring` in kernels/experts.py defines them.
//
// Shapes:  logits is contiguous float32 [T, count], bias is [count], and experts and weights are [T, choices].
//          scratch is [T, count + groups]: the experts' scores, and then the groups'.
// Launch:  grid.x is T, with one warp.
// Order:   the chosen weights are summed in the order of their choice.
// Speed:   the latency of one warp's reads. With 384 experts a lane has 12, so loops are unrolled to overlap them.
#include "gate.cuh"
#include "ranking.cuh"

__device__ inline float sum_of_two_best(const float32* scores, int count) {
  float best = minus_infinity(), second = best;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float score = score_at(scores, i);
    second = fmaxf(second, fminf(best, score));
    best = fmaxf(best, score);
  }
  return count > 1 ? best + second : best;
}

__device__ inline void drop_losing_groups(float32* scores, int count, int groups, int kept_groups) {
  float32* group_scores = scores + count;
  const int size = count / groups;
  __syncthreads();
#pragma unroll 1
  for (int g = threadIdx.x; g < groups; g += WARP) group_scores[g].value = sum_of_two_best(scores + g * size, size);
  __syncthreads();
  u64 last_kept = ABOVE_ALL_RANKS;
#pragma unroll 1
  for (int g = 0; g < kept_groups; ++g) last_kept = next_rank(group_scores, groups, last_kept);
#pragma unroll 1
  for (int e = threadIdx.x; e < count; e += WARP) {
    if (rank_of(group_scores, e / size) < last_kept) scores[e].value = minus_infinity();
  }
}

extern "C" __global__ void __launch_bounds__(WARP)
    route_biased(int* experts, float* weights, const float32* __restrict__ logits, const float* __restrict__ bias,
                 float32* scratch, i64 count, i64 choices, i64 groups, i64 kept_groups, i64 renormalises,
                 float factor) {
  logits += blockIdx.x * count, experts += blockIdx.x * choices, weights += blockIdx.x * choices;
  float32* scores = scratch + blockIdx.x * (count + groups);
#pragma unroll 4
  for (int e = threadIdx.x; e < count; e += WARP) scores[e].value = sigmoid_of(score_at(logits, e)) + bias[e];
  if (kept_groups < groups) drop_losing_groups(scores, count, groups, kept_groups);
  u64 last = ABOVE_ALL_RANKS;
  float total = 0;
#pragma unroll 1
  for (int j = 0; j < choices; ++j) {
    last = next_rank(scores, count, last);
    const float weight = sigmoid_of(score_at(logits, index_of(last)));
    total += weight;
    if (threadIdx.x == 0) experts[j] = index_of(last), weights[j] = weight;
  }
  const float divisor = renormalises ? total + 1e-20f : 1;
#pragma unroll 1
  for (int j = 0; threadIdx.x == 0 && j < choices; ++j) weights[j] = weights[j] / divisor * factor;
}
