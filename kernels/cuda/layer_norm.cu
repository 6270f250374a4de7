// residual += x, then out = (residual - mean) / sqrt(variance + eps) * weight + bias.
//
// Shapes:  x (or null), residual and out are contiguous [T, width]; weight and bias are [width].
// Launch:  one thread block for each row, of any number of whole warps.
// Order:   the residual is rounded to its type first. The variance is summed about the mean, in a pass of its own,
//          so a large mean cancels nothing. Each thread sums its columns in float32, in ascending order, and a fixed
//          tree joins the threads, so a row's result does not depend on the batch.
// Speed:   memory bandwidth, or launch latency in decode. Later readings of the residual come from cache.
#include "reduce.cuh"
#include "residual.cuh"
#include "scalar.cuh"

template <int N>
__device__ void add_layer_norm_row(Scalar* out, const Scalar* x, Scalar* residual, const Scalar* weight,
                                   const Scalar* bias, int width, float eps) {
  const auto add = [](float a, float b) { return a + b; };
  float total = 0;
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const Vector<N> sum = add_to_residual<N>(x, residual, column);
#pragma unroll
    for (int i = 0; i < N; ++i) total += sum[i];
  }
  const float mean = block_reduce(total, add) / width;
  float squares = 0;
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const Vector<N> sum = load<N>(residual + column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (sum[i] - mean) * (sum[i] - mean);
  }
  const float scale = rsqrtf(block_reduce(squares, add) / width + eps);
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const Vector<N> sum = load<N>(residual + column), gain = load<N>(weight + column), shift = load<N>(bias + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, (sum[i] - mean) * scale * gain[i] + shift[i]);
    store(out + column, result);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    add_layer_norm(Scalar* out, const Scalar* x, Scalar* residual, const Scalar* weight, const Scalar* bias,
                   i64 width, float eps) {
  const i64 row = blockIdx.x * width;
  if (x) x += row;
  if (fits_vectors(width, out, x, residual, weight, bias)) {
    add_layer_norm_row<VECTOR_ITEMS>(out + row, x, residual + row, weight, bias, width, eps);
  } else {
    add_layer_norm_row<1>(out + row, x, residual + row, weight, bias, width, eps);
  }
}
