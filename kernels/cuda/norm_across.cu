// Norms a token's queries as one vector and its keys as another, in place, of which this rank may hold only a part.
//
// Shapes:  qkv is contiguous [T, width], and starts with `normed` columns, the first `queries` of them queries. weights
//          is [normed]. squares is [T, count], for all heads of the model, the first `query_heads` of them queries.
// Launch:  grid.x is T.
// Order:   every thread sums the heads' squares in ascending order.
// Speed:   launch latency, or memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

__device__ inline float scale_of(const float* squares, int heads, int head_size, float eps) {
  float total = 0;
#pragma unroll 1
  for (int h = 0; h < heads; ++h) total += squares[h];
  return rsqrtf(total / (heads * head_size) + eps);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    norm_across(Scalar* qkv, const Scalar* weights, const float* squares, i64 width, i64 normed, i64 queries, i64 count,
                i64 query_heads, i64 head_size, float eps) {
  qkv += blockIdx.x * width, squares += blockIdx.x * count;
  const float query_scale = scale_of(squares, query_heads, head_size, eps);
  const float key_scale = scale_of(squares + query_heads, count - query_heads, head_size, eps);
#pragma unroll 1
  for (int i = threadIdx.x; i < normed; i += blockDim.x) {
    qkv[i] = Scalar::round(qkv[i].widen() * (i < queries ? query_scale : key_scale) * weights[i].widen());
  }
}
