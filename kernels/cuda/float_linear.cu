// out = x @ matrix.T in float32, for a router's few rows. cuBLAS would choose its order of summation by the batch.
//
// Shapes:  x is [T, columns], matrix is float32 [rows, columns], and out is float32 [T, rows]. All are contiguous.
// Launch:  a warp takes TILE_TOKENS tokens and TILE_ROWS rows. grid.x covers the tokens, and grid.y the rows.
// Order:   each lane sums its columns in ascending order, and a fixed tree joins the lanes.
// Speed:   in decode, the latency of a warp's reads. In prefill, the cache's bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

constexpr int TILE_TOKENS = 8, TILE_ROWS = 4, PRODUCT_THREADS = 128;
static_assert(TILE_TOKENS * TILE_ROWS == WARP, "each lane stores one result");

// The pointers and counts start at the tile. A tile that passes an edge repeats the last token or row.
template <int N>
__device__ float tile_result(const Scalar* x, const float32* matrix, int tokens, int rows, int columns) {
  float sums[TILE_TOKENS][TILE_ROWS] = {};
#pragma unroll 1
  for (int column = threadIdx.x % WARP * N; column < columns; column += WARP * N) {
    Vector<N, float32> weights[TILE_ROWS];
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) weights[r] = load<N>(matrix + (r < rows ? r : rows - 1) * columns + column);
#pragma unroll
    for (int t = 0; t < TILE_TOKENS; ++t) {
      const Vector<N> input = load<N>(x + (t < tokens ? t : tokens - 1) * columns + column);
#pragma unroll
      for (int i = 0; i < N * TILE_ROWS; ++i) {
        float& sum = sums[t][i % TILE_ROWS];
        sum = fmaf(input[i / TILE_ROWS], weights[i % TILE_ROWS][i / TILE_ROWS], sum);
      }
    }
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < WARP; ++i) {
    const float total = warp_reduce(sums[i / TILE_ROWS][i % TILE_ROWS], [](float a, float b) { return a + b; });
    if (i == threadIdx.x % WARP) own = total;
  }
  return own;
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS)
    float_linear(float* out, const Scalar* x, const float32* matrix, i64 tokens, i64 rows, i64 columns) {
  const i64 token = blockIdx.x * TILE_TOKENS, row = (blockIdx.y * blockDim.x + threadIdx.x) / WARP * TILE_ROWS;
  if (row >= rows) return;
  x += token * columns, matrix += row * columns;
  const float result = fits_vectors(columns, x, matrix)
                           ? tile_result<VECTOR_ITEMS>(x, matrix, tokens - token, rows - row, columns)
                           : tile_result<1>(x, matrix, tokens - token, rows - row, columns);
  const i64 own_token = token + threadIdx.x % WARP / TILE_ROWS, own_row = row + threadIdx.x % TILE_ROWS;
  if (own_token < tokens && own_row < rows) out[own_token * rows + own_row] = result;
}
