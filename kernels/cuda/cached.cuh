// Writes numbers to a cache, which holds the model's type or E4M3.
#pragma once
#include "scalar.cuh"

struct float8 {
  unsigned char bits;
  // To nearest, ties to even, and no further than 448. In integers, because only sm_89 and later have an instruction.
  __device__ static float8 round(float x) {
    const float size = fminf(fabsf(x), 448.f);
    const unsigned wide = __float_as_uint(size);
    const unsigned normal = ((wide + 0x7ffffu + (wide >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    // The last place of 2^14 is worth 2^-9, as a subnormal's is, so the addition does the rounding.
    const unsigned subnormal = __float_as_uint(size + 0x1p14f) & 0xf;
    const unsigned sign = __float_as_uint(x) >> 24 & 0x80;
    return {static_cast<unsigned char>(x != x ? 0x7f : sign | (size < 0x1p-6f ? subnormal : normal))};
  }
};

template <int N>
__device__ inline void store_cached(Scalar* to, Vector<N> numbers, float) {
  store(to, numbers);
}

// A true division, as in the reference. A product with the inverse would round some numbers the other way.
template <int N>
__device__ inline void store_cached(float8* to, Vector<N> numbers, float scale) {
  Vector<N, float8> codes;
#pragma unroll
  for (int i = 0; i < N; ++i) codes.set(i, numbers[i] / scale);
  store(to, codes);
}
