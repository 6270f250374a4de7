// Mamba-2. scan.cuh has the contract.
#include "scan.cuh"

struct SelectiveScan {
  static constexpr bool RECALLS = false;
  Scalar* out;
  const float *rates, *step_biases, *skips;
  float least_step, greatest_step;

  __device__ TokenFactors factors(int head, const Scalar* scalars, const float32*, const float32*) const {
    float step = softplus_of(scalars->widen() + step_biases[head]);
    // Not fminf and fmaxf, which would hide a NaN.
    step = step < least_step ? least_step : step > greatest_step ? greatest_step : step;
    return {expf(-rates[head] * step), step, 0, 1};
  }

  __device__ void finish(i64 index, int head, float result, float value, const Scalar* gate) const {
    out[index] = Scalar::round(fmaf(skips[head], value, result) * silu_of(gate->widen()));
  }
};

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, SCAN_BLOCKS)
    selective_scan(Scalar* out, const Scalar* convolved, const Scalar* projected, float32* states,
                   const int* query_starts, const int* sources, const int* stores, i64 heads, i64 skipped_heads,
                   i64 per_group, i64 key_size, i64 value_size, i64 projected_width, i64 own_columns,
                   const float* rates, const float* step_biases, const float* skips, float least_step,
                   float greatest_step) {
  scan_sequence({convolved, projected, states, query_starts, sources, stores, heads, skipped_heads, per_group, key_size,
                 value_size, projected_width, own_columns},
                SelectiveScan{out, rates, step_biases, skips, least_step, greatest_step});
}
