// out = silu(gate) * up.
//
// Shapes:  x is contiguous [T, 2 * width], each row its gate and then its up; out is contiguous [T, width].
// Launch:  grid.x is T. Any number of thread blocks along grid.y share a row.
// Order:   no sums. The arithmetic is float32, rounded once.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void silu_gate_row(Scalar* out, const Scalar* x, int width) {
  const int stride = gridDim.y * blockDim.x * N;
  for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += stride) {
    const Vector<N> gate = load<N>(x + column), up = load<N>(x + width + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, gate[i] / (1 + expf(-gate[i])) * up[i]);
    store(out + column, result);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) silu_gate(Scalar* out, const Scalar* x, i64 width) {
  const i64 row = blockIdx.x * width;
  if (fits_vectors(width, out, x)) {
    silu_gate_row<VECTOR_ITEMS>(out + row, x + 2 * row, width);
  } else {
    silu_gate_row<1>(out + row, x + 2 * row, width);
  }
}
