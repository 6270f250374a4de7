// out = gelu(x), by the tanh approximation. Both are contiguous [T, width]; gate.cuh has the rest of the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) gelu(Scalar* out, const Scalar* x, i64 width) {
  map_rows(out, x, width, [](float value) { return gelu_of(value); });
}
