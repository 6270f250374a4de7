// Copies slots of every layer's cache to rows, or with `inward` rows to whole blocks.
//
// Shapes:  in bytes, so that one kernel serves every type. caches is [L, 2] addresses of keys and values, each
//          [blocks, G, BLOCK_SIZE, head_bytes] with `block_stride` from one block to the next, which may hold more than
//          2^31 bytes; rows is contiguous [G, T, L, 2, head_bytes]. places is T slots, or with `inward` T / BLOCK_SIZE
//          blocks.
// Launch:  one thread block for each token and KV head.
// Order:   no arithmetic. Elements are copied bit for bit.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

template <int N>
__device__ void copy_row(char* row, const i64* caches, i64 cached, int parts, int head_bytes, bool inward) {
  struct alignas(N) Piece {
    char bytes[N];
  };
  for (int item = threadIdx.x * N; item < parts * head_bytes; item += blockDim.x * N) {
    Piece* in_cache = reinterpret_cast<Piece*>(caches[item / head_bytes] + cached + item % head_bytes);
    Piece* in_row = reinterpret_cast<Piece*>(row + item);
    if (inward) {
      *in_cache = *in_row;
    } else {
      *in_row = *in_cache;
    }
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    copy_kv(char* rows, const i64* caches, const int* places, i64 tokens, i64 layers, i64 head_bytes, i64 block_stride,
            i64 inward) {
  const i64 token = blockIdx.x, head = blockIdx.y;
  const i64 block = inward ? places[token / BLOCK_SIZE] : places[token] / BLOCK_SIZE;
  const i64 offset = (inward ? token : places[token]) % BLOCK_SIZE;
  const i64 cached = block * block_stride + (head * BLOCK_SIZE + offset) * head_bytes;
  char* row = rows + (head * tokens + token) * layers * 2 * head_bytes;
  // Every block of keys or of values starts at a multiple of VECTOR_BYTES.
  if ((head_bytes | reinterpret_cast<u64>(rows)) % VECTOR_BYTES == 0) {
    copy_row<VECTOR_BYTES>(row, caches, cached, 2 * layers, head_bytes, inward);
  } else {
    copy_row<1>(row, caches, cached, 2 * layers, head_bytes, inward);
  }
}
