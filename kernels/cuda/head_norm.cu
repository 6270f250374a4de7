// head = head / sqrt(mean(head^2) + eps) * its weights, in place, for the first heads of each token.
//
// Shapes:  qkv is contiguous [T, width], where the width is a whole number of heads; weights is [heads, D].
// Launch:  grid.x is T. A warp takes one head, and grid.y has enough thread blocks for all of them.
// Order:   each lane sums its columns in float32, in ascending order, and a fixed tree joins the lanes, so a head's
//          result does not depend on the batch.
// Speed:   memory bandwidth, or launch latency in decode. The second reading of a head comes from cache.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void norm_head(Scalar* head, const Scalar* weight, int head_size, float eps) {
  const int first = threadIdx.x % WARP * N;
  float squares = 0;
  // A head takes a lane one or two turns, and unrolling these loops spills registers on sm_100.
#pragma unroll 1
  for (int column = first; column < head_size; column += WARP * N) {
    const Vector<N> vector = load<N>(head + column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += vector[i] * vector[i];
  }
  const float scale = rsqrtf(warp_reduce(squares, [](float a, float b) { return a + b; }) / head_size + eps);
#pragma unroll 1
  for (int column = first; column < head_size; column += WARP * N) {
    const Vector<N> vector = load<N>(head + column), gain = load<N>(weight + column);
    Vector<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, vector[i] * scale * gain[i]);
    store(head + column, result);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    norm_heads(Scalar* qkv, const Scalar* weights, i64 width, i64 heads, i64 head_size, float eps) {
  const i64 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  if (head >= heads) return;
  Scalar* at = qkv + blockIdx.x * width + head * head_size;
  if (fits_vectors(head_size, qkv, weights)) {
    norm_head<VECTOR_ITEMS>(at, weights + head * head_size, head_size, eps);
  } else {
    norm_head<1>(at, weights + head * head_size, head_size, eps);
  }
}
