// out = max(x, 0)^2, and NaN stays NaN. Both are contiguous [T, width]; gate.cuh has the rest of the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) squared_relu(Scalar* out, const Scalar* x, i64 width) {
  map_rows(out, x, width, [](float value) { return value < 0 ? 0 : value * value; });
}
