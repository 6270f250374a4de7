// out = gate * sigmoid(slope * gate) * (up + 1), with gate at most the limit and up within it.
// gate.cuh has the contract.
#include "gate.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    clamped_gate(Scalar* out, const Scalar* x, i64 width, float slope, float limit) {
  gate_rows(out, x, width, [=](float gate, float up) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate / (1 + expf(-slope * gate)) * (up + 1);
  });
}
