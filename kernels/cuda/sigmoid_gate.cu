// x = x * sigmoid(gate). Both are contiguous [T, width]; gate.cuh has the rest of the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) sigmoid_gate(Scalar* x, const Scalar* gate, i64 width) {
  combine_rows(x, x, gate, width, width, [](float value, float logit) { return value * sigmoid_of(logit); });
}
