// Writes each token's vector to its slot.
//
// Shapes:  x is [T, width], with `stride` elements from one token to the next; slots is [T]; vectors is contiguous
//          [slots, width], and may hold more than 2^31 elements.
// Launch:  one thread block for each token.
// Order:   elements are copied bit for bit, or for an E4M3 cache scaled and rounded.
// Speed:   launch latency.
#include "cached.cuh"
#include "reduce.cuh"

template <int N, class Cached>
__device__ void store_vector(Cached* to, const Scalar* x, int width, float scale) {
#pragma unroll 1
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    store_cached(to + column, load<N>(x + column), scale);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    store_vectors(void* vectors, const Scalar* x, const int* slots, i64 stride, i64 width, i64 is_fp8, float scale) {
  x += blockIdx.x * stride;
  const auto store_as = [&](auto kind) {
    auto* to = static_cast<decltype(kind)*>(vectors) + slots[blockIdx.x] * width;
    if (fits_vectors(width, vectors, x)) {
      store_vector<VECTOR_ITEMS>(to, x, width, scale);
    } else {
      store_vector<1>(to, x, width, scale);
    }
  };
  is_fp8 ? store_as(float8{}) : store_as(Scalar{});
}
