// Adds up each token's rows, one from each of its experts, times their weights.
//
// Shapes:  x is contiguous [T * choices, width], weights is [T, choices], and out is [T, width].
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   one float32 sum for each output, in the order of the choices, rounded once.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void mix_row(Scalar* out, const Scalar* x, const float* weights, int choices, int width) {
  const int stride = gridDim.y * blockDim.x * N;
#pragma unroll 1
  for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += stride) {
    float sums[N] = {};
    // Unrolled, so that a decode does not wait for its rows one after another.
#pragma unroll 4
    for (int j = 0; j < choices; ++j) {
      const Vector<N> term = load<N>(x + j * width + column);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weights[j] * term[i];
    }
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, sums[i]);
    store(out + column, result);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    mix_experts(Scalar* out, const Scalar* x, i64 width, const float* weights, i64 choices) {
  const i64 first = blockIdx.x * choices;
  if (fits_vectors(width, out, x)) {
    mix_row<VECTOR_ITEMS>(out + blockIdx.x * width, x + first * width, weights + first, choices, width);
  } else {
    mix_row<1>(out + blockIdx.x * width, x + first * width, weights + first, choices, width);
  }
}
