// out = x @ matrix.T in float32, for a router's few rows. cuBLAS would choose its order of summation by the batch.
//
// Shapes:  x is [T, columns], matrix is float32 [rows, columns], and out is float32 [T, rows]. All are contiguous.
// Launch:  a thread block takes TILE_TOKENS tokens and TILE_ROWS rows. grid.x covers the tokens, and grid.y the rows.
// Order:   each thread sums its columns in ascending order, a fixed tree joins a warp's lanes, and the warps are added
//          in ascending order.
// Speed:   in decode, the latency of a thread's reads, so a block's warps share the columns. In prefill,
//          the cache's bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

constexpr int TILE_TOKENS = 8, TILE_ROWS = 4, PRODUCT_THREADS = 128;
static_assert(TILE_TOKENS * TILE_ROWS == WARP, "each lane stores one result");

// A warp's part of one result for each lane. The pointers and counts start at the tile.
// A tile that passes an edge repeats the last token or row.
template <int N>
__device__ float tile_result(const Scalar* x, const float32* matrix, int tokens, int rows, int columns) {
  float sums[WARP] = {};
#pragma unroll 1
  for (int column = threadIdx.x * N; column < columns; column += PRODUCT_THREADS * N) {
    Vector<N, float32> weights[TILE_ROWS];
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) weights[r] = load<N>(matrix + (r < rows ? r : rows - 1) * columns + column);
#pragma unroll
    for (int t = 0; t < TILE_TOKENS; ++t) {
      const Vector<N> input = load<N>(x + (t < tokens ? t : tokens - 1) * columns + column);
#pragma unroll
      for (int i = 0; i < N * TILE_ROWS; ++i) {
        float& sum = sums[t * TILE_ROWS + i % TILE_ROWS];
        sum = fmaf(input[i / TILE_ROWS], weights[i % TILE_ROWS][i / TILE_ROWS], sum);
      }
    }
  }
  // In each round a lane keeps half of its sums and hands over the rest, which takes 31 shuffles instead of 160.
#pragma unroll
  for (int kept = WARP / 2; kept > 0; kept /= 2) {
    const bool is_upper = threadIdx.x & kept;
#pragma unroll
    for (int i = 0; i < WARP / 2; ++i) {
      if (i >= kept) continue;
      const float lower = sums[i], upper = sums[i + kept];
      sums[i] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, kept);
    }
  }
  return sums[0];
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS)
    float_linear(float* out, const Scalar* x, const float32* matrix, i64 tokens, i64 rows, i64 columns) {
  __shared__ float parts[PRODUCT_THREADS];
  const i64 token = blockIdx.x * TILE_TOKENS, row = blockIdx.y * TILE_ROWS;
  x += token * columns, matrix += row * columns;
  parts[threadIdx.x] = fits_vectors(columns, x, matrix)
                           ? tile_result<VECTOR_ITEMS>(x, matrix, tokens - token, rows - row, columns)
                           : tile_result<1>(x, matrix, tokens - token, rows - row, columns);
  __syncthreads();
  const i64 own_token = token + threadIdx.x / TILE_ROWS, own_row = row + threadIdx.x % TILE_ROWS;
  if (threadIdx.x >= WARP || own_token >= tokens || own_row >= rows) return;
  float result = 0;
#pragma unroll
  for (int part = 0; part < PRODUCT_THREADS / WARP; ++part) result += parts[part * WARP + threadIdx.x];
  out[own_token * rows + own_row] = result;
}
