// Rotates a step's queries in place, and writes its rotated keys and its values to the cache.
//
// Shapes:  qkv is contiguous [T, H + 2G, D]; cos_sin is float32 [positions, D], cosines first; positions and slots
//          are [T]; keys and values are [blocks, G, BLOCK_SIZE, D], with `block_stride` elements from one block to the
//          next, and may hold more than 2^31 elements.
// Launch:  one thread block for each token. A thread owns element i of a head together with element i + D/2, so
//          rotating in place needs no barrier.
// Order:   see rotation.cuh. Values are copied bit for bit. For an E4M3 cache, both are then scaled and rounded again.
// Speed:   memory bandwidth, or launch latency in decode.
#include "cached.cuh"
#include "reduce.cuh"
#include "rotation.cuh"

// `keys` and `values` point to the token's slot under the first KV head.
template <int N, class Cached>
__device__ void rope_store_token(Scalar* qkv, const float32* cos_sin, Cached* keys, Cached* values, int heads,
                                 int kv_heads, int head_size, float key_scale, float value_scale) {
  const int half = head_size / 2, first_value_head = heads + kv_heads;
  for (int pair = threadIdx.x * N; pair < (first_value_head + kv_heads) * half; pair += blockDim.x * N) {
    const int head = pair / half, column = pair % half;
    const bool is_value = head >= first_value_head;
    Scalar* at = qkv + head * head_size + column;
    Vector<N> first = load<N>(at), second = load<N>(at + half);
    if (!is_value) rotate_pairs(first, second, cos_sin + column, half);
    if (head < heads) {
      store(at, first);
      store(at + half, second);
    } else {
      const int kv_head = head - (is_value ? first_value_head : heads);
      Cached* to = (is_value ? values : keys) + kv_head * BLOCK_SIZE * head_size + column;
      store_cached(to, first, is_value ? value_scale : key_scale);
      store_cached(to + half, second, is_value ? value_scale : key_scale);
    }
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    rope_store(Scalar* qkv, const float32* cos_sin, void* keys, void* values, const int* positions, const int* slots,
               i64 heads, i64 kv_heads, i64 head_size, i64 block_stride, i64 is_fp8, float key_scale,
               float value_scale) {
  const int slot = slots[blockIdx.x];
  const i64 cached = slot / BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * head_size;
  qkv += blockIdx.x * (heads + 2 * kv_heads) * head_size;
  cos_sin += positions[blockIdx.x] * head_size;
  const auto store_as = [&](auto kind) {
    using Cached = decltype(kind);
    Cached *key = static_cast<Cached*>(keys) + cached, *value = static_cast<Cached*>(values) + cached;
    if (fits_vectors(head_size / 2, qkv, cos_sin, keys, values)) {
      rope_store_token<VECTOR_ITEMS>(qkv, cos_sin, key, value, heads, kv_heads, head_size, key_scale, value_scale);
    } else {
      rope_store_token<1>(qkv, cos_sin, key, value, heads, kv_heads, head_size, key_scale, value_scale);
    }
  };
  is_fp8 ? store_as(float8{}) : store_as(Scalar{});
}
