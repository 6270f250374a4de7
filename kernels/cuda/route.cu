// Each token's experts and their weights, as kernels/experts.py defines them.
//
// Shapes:  logits is contiguous [T, count]; experts and weights are [T, choices].
// Launch:  grid.x is T, with one warp.
// Order:   each lane sums its experts in float32, in ascending order, and a fixed tree joins the lanes. Chosen experts
//          are summed in the order of their choice.
// Speed:   launch latency.
#include "reduce.cuh"
#include "scalar.cuh"

enum Scoring { CHOSEN, ALL, SIGMOID };

__device__ inline float logit_at(const Scalar* logits, int expert) {
  const float logit = logits[expert].widen();
  return logit == logit ? logit + 0.f : __uint_as_float(0xff800000u);
}

// Larger for an expert that is chosen sooner, and never 0.
__device__ inline u64 rank_of(const Scalar* logits, int expert) {
  const unsigned bits = __float_as_uint(logit_at(logits, expert));
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(expert);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    route(int* experts, float* weights, const Scalar* logits, i64 count, i64 choices, i64 scoring) {
  logits += blockIdx.x * count, experts += blockIdx.x * choices, weights += blockIdx.x * choices;
  u64 last = ~0ull;
  float peak = 0, total = 0;
#pragma unroll 1
  for (int j = 0; j < choices; ++j) {
    u64 best = 0;
#pragma unroll 1
    for (int e = threadIdx.x; e < count; e += WARP) {
      const u64 rank = rank_of(logits, e);
      best = rank < last && rank > best ? rank : best;
    }
    last = warp_reduce(best, [](u64 a, u64 b) { return a > b ? a : b; });
    const int expert = ~unsigned(last);
    const float logit = logit_at(logits, expert);
    peak = j ? peak : logit;
    const float weight = scoring == SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - peak);
    total += weight;
    if (threadIdx.x == 0) experts[j] = expert, weights[j] = weight;
  }
  if (scoring == ALL) {
    total = 0;
#pragma unroll 1
    for (int e = threadIdx.x; e < count; e += WARP) total += expf(logit_at(logits, e) - peak);
    total = warp_reduce(total, [](float a, float b) { return a + b; });
  }
#pragma unroll 1
  for (int j = 0; threadIdx.x == 0 && scoring != SIGMOID && j < choices; ++j) weights[j] /= total;
}
