// Gated DeltaNet, up to query @ state in float32. delta_norm.cu finishes the op, and scan.cuh has the contract.
#include "scan.cuh"

struct DeltaRule {
  static constexpr bool RECALLS = true;
  float* out;
  const float *rates, *step_biases;
  int heads, key_size;

  // What makes a vector a unit one. The token's MIN_SHARERS threads share the sum.
  __device__ float unit_scale(const float32* vector) const {
    float squares = 0;
#pragma unroll 1
    for (int i = threadIdx.x % MIN_SHARERS * RUN_ROWS; i < key_size; i += MIN_SHARERS * RUN_ROWS) {
      const Quad terms = load<RUN_ROWS>(vector + i);
#pragma unroll
      for (int j = 0; j < RUN_ROWS; ++j) squares = fmaf(terms[j], terms[j], squares);
    }
#pragma unroll
    for (int distance = MIN_SHARERS / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    }
    return rsqrtf(squares + 1e-6f);
  }

  // The staged query and key stay as they are, and their scales go into the factors.
  __device__ TokenFactors factors(int head, const Scalar* scalars, const float32* query, const float32* key) const {
    const float strength = sigmoid_of(scalars[0].widen());
    const float decay = expf(-rates[head] * softplus_of(scalars[heads].widen() + step_biases[head]));
    const float key_scale = unit_scale(key);
    return {decay, strength * key_scale, decay * key_scale, unit_scale(query) * rsqrtf(key_size)};
  }

  __device__ void finish(i64 index, int, float result, float, const Scalar*) const { out[index] = result; }
};

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, SCAN_BLOCKS)
    delta_rule(float* out, const Scalar* convolved, const Scalar* projected, float32* states, const int* query_starts,
               const int* sources, const int* stores, i64 heads, i64 skipped_heads, i64 per_group, i64 key_size,
               i64 value_size, i64 projected_width, i64 own_columns, const float* rates, const float* step_biases) {
  scan_sequence({convolved, projected, states, query_starts, sources, stores, heads, skipped_heads, per_group, key_size,
                 value_size, projected_width, own_columns},
                DeltaRule{out, rates, step_biases, int(heads), int(key_size)});
}
