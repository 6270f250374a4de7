// Copies slots of every layer's cache to rows, or with `inward` rows to whole blocks.
//
// Shapes:  caches is [L, 2] addresses of keys and values, each [blocks, G, BLOCK_SIZE, D], which may hold more than
//          2^31 elements; rows is contiguous [G, T, L, 2, D]. places is T slots, or with `inward` T / BLOCK_SIZE blocks.
// Launch:  one thread block for each token and KV head.
// Order:   no arithmetic. Elements are copied bit for bit.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void copy_row(Scalar* row, const i64* caches, i64 cached, int parts, int head_size, bool inward) {
  for (int item = threadIdx.x * N; item < parts * head_size; item += blockDim.x * N) {
    Scalar* at = reinterpret_cast<Scalar*>(caches[item / head_size]) + cached + item % head_size;
    if (inward) {
      store(at, load<N>(row + item));
    } else {
      store(row + item, load<N>(at));
    }
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    copy_kv(Scalar* rows, const i64* caches, const int* places, i64 tokens, i64 layers, i64 kv_heads, i64 head_size,
            i64 inward) {
  const i64 token = blockIdx.x, head = blockIdx.y;
  const i64 block = inward ? places[token / BLOCK_SIZE] : places[token] / BLOCK_SIZE;
  const i64 offset = (inward ? token : places[token]) % BLOCK_SIZE;
  const i64 cached = ((block * kv_heads + head) * BLOCK_SIZE + offset) * head_size;
  Scalar* row = rows + (head * tokens + token) * layers * 2 * head_size;
  // Every cache starts an allocation or its second half, so it is aligned if its rows are whole vectors.
  if (fits_vectors(head_size, rows)) {
    copy_row<VECTOR_ITEMS>(row, caches, cached, 2 * layers, head_size, inward);
  } else {
    copy_row<1>(row, caches, cached, 2 * layers, head_size, inward);
  }
}
