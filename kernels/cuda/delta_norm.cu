// Finishes `delta_rule`: out = a head's RMS norm * weight * silu(gate). The scan cannot, as it splits a head's columns.
//
// Shapes:  x is contiguous float32 [T, H * Dv], and out has that shape. weight is [Dv]. projected is contiguous
//          [T, projected_width], and its gates start at column `channels`.
// Launch:  grid.x is T. A warp takes one head, and grid.y has enough thread blocks for all of them.
// Order:   each lane sums its columns in ascending order, and a fixed tree joins the lanes.
// Speed:   memory bandwidth, or launch latency in decode.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    delta_norm(Scalar* out, const float* x, const Scalar* projected, const float* weight, i64 heads, i64 value_size,
               i64 channels, i64 projected_width, float eps) {
  const i64 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  if (head >= heads) return;
  const i64 first = (blockIdx.x * heads + head) * value_size;
  const Scalar* gates = projected + blockIdx.x * projected_width + channels + head * value_size;
  float squares = 0;
#pragma unroll 1
  for (int i = threadIdx.x % WARP; i < value_size; i += WARP) squares = fmaf(x[first + i], x[first + i], squares);
  const float scale = rsqrtf(warp_reduce(squares, [](float a, float b) { return a + b; }) / value_size + eps);
#pragma unroll 1
  for (int i = threadIdx.x % WARP; i < value_size; i += WARP) {
    out[first + i] = Scalar::round(x[first + i] * scale * weight[i] * silu_of(gates[i].widen()));
  }
}
