// residual += x, then out = residual / sqrt(mean(residual^2) + eps) * weight.
//
// Shapes:  x (or null), residual and out are contiguous [T, width]; weight is [width].
// Launch:  one thread block for each row, of any number of whole warps.
// Order:   the residual is rounded to its type before it is squared. Each thread sums its columns in float32, in
//          ascending order, and a fixed tree joins the threads, so a row's result does not depend on the batch.
// Speed:   memory bandwidth, or launch latency in decode. The second reading of the residual comes from cache.
#include "reduce.cuh"
#include "residual.cuh"
#include "scalar.cuh"

template <int N>
__device__ void add_norm_row(Scalar* out, const Scalar* x, Scalar* residual, const Scalar* weight, int width,
                             float eps) {
  float squares = 0;
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const Vector<N> sum = add_to_residual<N>(x, residual, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += sum[i] * sum[i];
  }
  const float scale = rsqrtf(block_reduce(squares, [](float a, float b) { return a + b; }) / width + eps);
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const Vector<N> sum = load<N>(residual + column), gain = load<N>(weight + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, sum[i] * scale * gain[i]);
    store(out + column, result);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    add_norm(Scalar* out, const Scalar* x, Scalar* residual, const Scalar* weight, i64 width, float eps) {
  const i64 row = blockIdx.x * width;
  if (x) x += row;
  if (fits_vectors(width, out, x, residual, weight)) {
    add_norm_row<VECTOR_ITEMS>(out + row, x, residual + row, weight, width, eps);
  } else {
    add_norm_row<1>(out + row, x, residual + row, weight, width, eps);
  }
}
