// Norms each group of heads as one vector, in place. This rank may hold only a part of a group.
//
// Shapes:  x is contiguous [T, H * Dv], and weights is [H * Dv]. squares is [T, all_heads], for all heads of the model.
// Launch:  grid.x is T. A warp takes one head, and grid.y has enough thread blocks for all of them.
// Order:   each lane sums its heads of the whole group in ascending order, and a fixed tree joins the lanes. So the
//          sum is the same on every rank.
// Speed:   memory bandwidth, or launch latency in decode.
#include "reduce.cuh"
#include "scalar.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    norm_groups(Scalar* x, const float* weights, const float* squares, i64 heads, i64 first_head, i64 all_heads,
                i64 per_group, i64 value_size, float eps) {
  const int head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  if (head >= heads) return;
  squares += blockIdx.x * all_heads + int(first_head + head) / int(per_group) * per_group;
  float total = 0;
#pragma unroll 1
  for (int h = threadIdx.x % WARP; h < per_group; h += WARP) total += squares[h];
  total = warp_reduce(total, [](float a, float b) { return a + b; });
  const float scale = rsqrtf(total / (per_group * value_size) + eps);
  x += (blockIdx.x * heads + head) * value_size, weights += head * value_size;
#pragma unroll 1
  for (int i = threadIdx.x % WARP; i < value_size; i += WARP) x[i] = Scalar::round(x[i].widen() * scale * weights[i]);
}
