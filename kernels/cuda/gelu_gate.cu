// out = gelu(gate) * up, by the tanh approximation. gate.cuh has the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) gelu_gate(Scalar* out, const Scalar* x, i64 width) {
  gate_rows(out, x, width, [](float gate, float up) { return gelu_of(gate) * up; });
}
