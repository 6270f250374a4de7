// out = gelu(x), by the tanh approximation.
//
// Shapes:  x and out are contiguous [T, width].
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   no sums. The arithmetic is float32, rounded once.
// Speed:   memory bandwidth.
#include "gate.cuh"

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
