// Takes scores from the highest down, and equal scores by rising index. NaN counts as minus infinity.
#pragma once
#include "reduce.cuh"
#include "scalar.cuh"

constexpr u64 ABOVE_ALL_RANKS = ~0ull;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// Adding zero makes minus zero tie with zero.
template <class T>
__device__ inline float score_at(const T* scores, int index) {
  const float score = scores[index].widen();
  return score == score ? score + 0.f : minus_infinity();
}

// Larger for an index that is taken sooner, and never 0.
template <class T>
__device__ inline u64 rank_of(const T* scores, int index) {
  const unsigned bits = __float_as_uint(score_at(scores, index));
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(index);
}

__device__ inline int index_of(u64 rank) { return ~unsigned(rank); }

// The highest rank below `last`. The thread block must be one warp, and all of it must call.
template <class T>
__device__ inline u64 next_rank(const T* scores, int count, u64 last) {
  u64 best = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < count; index += WARP) {
    const u64 rank = rank_of(scores, index);
    best = rank < last && rank > best ? rank : best;
  }
  return warp_reduce(best, [](u64 a, u64 b) { return a > b ? a : b; });
}
