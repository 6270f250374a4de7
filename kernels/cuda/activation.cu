// out = silu(gate) * up. gate.cuh has the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) silu_gate(Scalar* out, const Scalar* x, i64 width) {
  gate_rows(out, x, width, [](float gate, float up) { return silu_of(gate) * up; });
}
