// out = x * (1 + erf(x / sqrt(2))) / 2. Both are contiguous [T, width]; gate.cuh has the rest of the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) exact_gelu(Scalar* out, const Scalar* x, i64 width) {
  map_rows(out, x, width, [](float value) { return 0.5f * value * (1 + erff(value * 0.70710678f)); });
}
