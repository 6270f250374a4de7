// RoPE's arithmetic. Each result is two float32 products and their sum, rounded once.
#pragma once
#include "scalar.cuh"

// `cosines` points to the pairs' cosines, and their sines are `half` further on.
template <int N>
__device__ inline void rotate_pairs(Vector<N>& first, Vector<N>& second, const float32* cosines, int half) {
  const Vector<N, float32> cosine = load<N>(cosines), sine = load<N>(cosines + half);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float a = first[i], b = second[i];
    first.set(i, a * cosine[i] - b * sine[i]);
    second.set(i, b * cosine[i] + a * sine[i]);
  }
}
