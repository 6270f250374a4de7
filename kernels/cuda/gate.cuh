// The activations, an element at a time. A gated one is out = combine(gate, up).
//
// Shapes:  out is contiguous [T, width]. For gate_rows, x is contiguous [T, 2 * width]: a row's gate, then its up.
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   no sums. The arithmetic is float32, rounded once.
// Speed:   memory bandwidth.
#pragma once
#include "reduce.cuh"
#include "scalar.cuh"

__device__ inline float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float silu_of(float x) { return x / (1 + expf(-x)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which is cheaper and does not cancel for negative u.
__device__ inline float gelu_of(float x) {
  constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216f, CUBIC = 0.044715f;
  return x / (1 + expf(-TWICE_ROOT_OF_2_OVER_PI * x * (1 + CUBIC * x * x)));
}

template <int N, class Combine>
__device__ void combine_row(Scalar* out, const Scalar* first, const Scalar* second, int width, Combine combine) {
  const int stride = gridDim.y * blockDim.x * N;
  for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += stride) {
    const Vector<N> a = load<N>(first + column), b = load<N>(second + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, combine(a[i], b[i]));
    store(out + column, result);
  }
}

// The inputs' rows are `stride` apart, which is a multiple of the width.
template <class Combine>
__device__ void combine_rows(Scalar* out, const Scalar* first, const Scalar* second, i64 width, i64 stride,
                             Combine combine) {
  const i64 from = blockIdx.x * stride, to = blockIdx.x * width;
  if (fits_vectors(width, out, first, second)) {
    combine_row<VECTOR_ITEMS>(out + to, first + from, second + from, width, combine);
  } else {
    combine_row<1>(out + to, first + from, second + from, width, combine);
  }
}

template <class Combine>
__device__ void gate_rows(Scalar* out, const Scalar* x, i64 width, Combine combine) {
  combine_rows(out, x, x + width, width, 2 * width, combine);
}

template <class Function>
__device__ void map_rows(Scalar* out, const Scalar* x, i64 width, Function function) {
  combine_rows(out, x, x, width, width, [function](float value, float) { return function(value); });
}
