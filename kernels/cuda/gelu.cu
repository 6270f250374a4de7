// out = gelu(x), by the tanh approximation.
//
// Shapes:  x and out are contiguous [T, width].
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   no sums. The arithmetic is float32, rounded once.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which is cheaper and does not cancel for negative u.
__device__ inline float gelu_of(float x) {
  constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216f, CUBIC = 0.044715f;
  return x / (1 + expf(-TWICE_ROOT_OF_2_OVER_PI * x * (1 + CUBIC * x * x)));
}

template <int N>
__device__ void gelu_row(Scalar* out, const Scalar* x, int width) {
  const int stride = gridDim.y * blockDim.x * N;
  for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += stride) {
    Vector<N> vector = load<N>(x + column);
#pragma unroll
    for (int i = 0; i < N; ++i) vector.set(i, gelu_of(vector[i]));
    store(out + column, vector);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) gelu(Scalar* out, const Scalar* x, i64 width) {
  const i64 row = blockIdx.x * width;
  if (fits_vectors(width, out, x)) {
    gelu_row<VECTOR_ITEMS>(out + row, x + row, width);
  } else {
    gelu_row<1>(out + row, x + row, width);
  }
}
