// out = combine(gate, up), for the gated activations.
//
// Shapes:  x is contiguous [T, 2 * width], each row its gate and then its up; out is contiguous [T, width].
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   no sums. The arithmetic is float32, rounded once.
// Speed:   memory bandwidth.
#pragma once
#include "reduce.cuh"
#include "scalar.cuh"

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which is cheaper and does not cancel for negative u.
__device__ inline float gelu_of(float x) {
  constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216f, CUBIC = 0.044715f;
  return x / (1 + expf(-TWICE_ROOT_OF_2_OVER_PI * x * (1 + CUBIC * x * x)));
}

template <int N, class Combine>
__device__ void gate_row(Scalar* out, const Scalar* x, int width, Combine combine) {
  const int stride = gridDim.y * blockDim.x * N;
  for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += stride) {
    const Vector<N> gate = load<N>(x + column), up = load<N>(x + width + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, combine(gate[i], up[i]));
    store(out + column, result);
  }
}

template <class Combine>
__device__ void gate_rows(Scalar* out, const Scalar* x, i64 width, Combine combine) {
  const i64 row = blockIdx.x * width;
  if (fits_vectors(width, out, x)) {
    gate_row<VECTOR_ITEMS>(out + row, x + 2 * row, width, combine);
  } else {
    gate_row<1>(out + row, x + 2 * row, width, combine);
  }
}
