// Rotates a step's queries in place, and writes its rotated keys and its values to the cache.
//
// Shapes:  qkv is contiguous [T, H + 2G, D]; cos_sin is float32 [positions, D], cosines first; positions and slots
//          are [T]; keys and values are [blocks, G, BLOCK_SIZE, D], and may hold more than 2^31 elements.
// Launch:  one thread block for each token. A thread owns element i of a head together with element i + D/2, so
//          rotating in place needs no barrier.
// Order:   each result is two float32 products and their sum, rounded once. Values are copied bit for bit.
// Speed:   memory bandwidth, or launch latency in decode.
#include "reduce.cuh"
#include "scalar.cuh"

// `keys` and `values` point to the token's slot under the first KV head.
template <int N>
__device__ void rope_store_token(Scalar* qkv, const float32* cos_sin, Scalar* keys, Scalar* values, int heads,
                                 int kv_heads, int head_size) {
  const int half = head_size / 2, first_value_head = heads + kv_heads;
  for (int pair = threadIdx.x * N; pair < (first_value_head + kv_heads) * half; pair += blockDim.x * N) {
    const int head = pair / half, column = pair % half;
    Scalar* at = qkv + head * head_size + column;
    Vector<N> first = load<N>(at), second = load<N>(at + half);
    if (head < first_value_head) {
      const Vector<N, float32> cosine = load<N>(cos_sin + column), sine = load<N>(cos_sin + half + column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float a = first[i], b = second[i];
        first.set(i, a * cosine[i] - b * sine[i]);
        second.set(i, b * cosine[i] + a * sine[i]);
      }
    }
    if (head >= first_value_head) {
      at = values + (head - first_value_head) * BLOCK_SIZE * head_size + column;
    } else if (head >= heads) {
      at = keys + (head - heads) * BLOCK_SIZE * head_size + column;
    }
    store(at, first);
    store(at + half, second);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    rope_store(Scalar* qkv, const float32* cos_sin, Scalar* keys, Scalar* values, const int* positions,
               const int* slots, i64 heads, i64 kv_heads, i64 head_size) {
  const int slot = slots[blockIdx.x];
  const i64 cached = (slot / BLOCK_SIZE * kv_heads * BLOCK_SIZE + slot % BLOCK_SIZE) * head_size;
  qkv += blockIdx.x * (heads + 2 * kv_heads) * head_size;
  cos_sin += positions[blockIdx.x] * head_size;
  if (fits_vectors(head_size / 2, qkv, cos_sin, keys, values)) {
    rope_store_token<VECTOR_ITEMS>(qkv, cos_sin, keys + cached, values + cached, heads, kv_heads, head_size);
  } else {
    rope_store_token<1>(qkv, cos_sin, keys + cached, values + cached, heads, kv_heads, head_size);
  }
}
