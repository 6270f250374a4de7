// out[t] = table[token_ids[t] - first_id], or zeros for a token that this rank's slice of the table does not hold.
//
// Shapes:  token_ids is [T]; table is contiguous [rows, width] and out is contiguous [T, width]. No id, however
//          wild, reads outside the table.
// Launch:  one thread block for each token.
// Order:   no arithmetic. Rows are copied bit for bit.
// Speed:   memory bandwidth, or launch latency in decode.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void embed_row(Scalar* out, const Scalar* row, int width) {
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    Vector<N> vector{};
    if (row) vector = load<N>(row + column);
    store(out + column, vector);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    embed(Scalar* out, const int* token_ids, const Scalar* table, i64 first_id, i64 rows, i64 width) {
  const i64 index = token_ids[blockIdx.x] - first_id;
  const Scalar* row = 0 <= index && index < rows ? table + index * width : nullptr;
  if (fits_vectors(width, out, table)) {
    embed_row<VECTOR_ITEMS>(out + blockIdx.x * width, row, width);
  } else {
    embed_row<1>(out + blockIdx.x * width, row, width);
  }
}
