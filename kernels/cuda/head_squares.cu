// out[t, i] = the sum of the squares of head sources[i] of token t, or 0 if that is negative.
//
// Shapes:  qkv is contiguous [T, width]; sources is [count]; out is float32 [T, count].
// Launch:  grid.x is T. A warp takes one output, and grid.y has enough thread blocks for all of them.
// Order:   each lane sums its columns in ascending order, and a fixed tree joins the lanes.
// Speed:   launch latency, or memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    head_squares(float* out, const Scalar* qkv, const int* sources, i64 width, i64 count, i64 head_size) {
  const i64 i = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  if (i >= count) return;
  float squares = 0;
#pragma unroll 1
  for (int column = threadIdx.x % WARP; sources[i] >= 0 && column < head_size; column += WARP) {
    const float value = qkv[blockIdx.x * width + sources[i] * head_size + column].widen();
    squares += value * value;
  }
  squares = warp_reduce(squares, [](float a, float b) { return a + b; });
  if (threadIdx.x % WARP == 0) out[blockIdx.x * count + i] = squares;
}
