// Folds runs of rows of x into sums, in place: their sum, their sum weighted by position + 1, or their maximum.
//
// Shapes:  x is contiguous [T, width], and sums is float32 [P, width]. spans is [P, 3]: the first row, the number of
//          rows, and the first row's position.
// Launch:  grid.x is P. The threads along grid.y take one column each.
// Order:   a column's rows in ascending order, in float32, so no bit depends on how a prompt was cut into chunks.
// Speed:   the latency of a thread's reads, which the unrolled loop overlaps.
#include "reduce.cuh"
#include "scalar.cuh"

// As POOL_MODES in kernels/ops.py.
constexpr int POOL_WEIGHTED = 1, POOL_MAX = 2;

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    pool_rows(float* sums, const Scalar* x, const int* spans, i64 width, i64 mode) {
  const i64 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const int first = spans[3 * blockIdx.x], count = spans[3 * blockIdx.x + 1], position = spans[3 * blockIdx.x + 2];
  x += first * width + column, sums += blockIdx.x * width + column;
  float total = *sums;
#pragma unroll 8
  for (int row = 0; row < count; ++row) {
    const float value = x[row * width].widen();
    if (mode == POOL_MAX) total = value > total || value != value ? value : total;
    // The product is rounded before it is added, as on the other back ends.
    else total += __fmul_rn(value, mode == POOL_WEIGHTED ? position + row + 1 : 1);
  }
  *sums = total;
}
