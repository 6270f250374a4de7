// Multiplies each choice's weight by its expert's scale, in place.
//
// Shapes:  weights is float32 and experts is int32, each contiguous with `count` elements; scales is float32 [E].
// Launch:  one thread for each choice.
// Order:   one float32 product.
// Speed:   launch latency.
#include "reduce.cuh"
#include "scalar.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    scale_choices(float* weights, const int* experts, const float* scales, i64 count) {
  const i64 choice = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (choice < count) weights[choice] *= scales[experts[choice]];
}
