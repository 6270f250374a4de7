// out = silu(the convolution of x's first C columns). convolution.cuh has the contract.
#include "convolution.cuh"

extern "C" __global__ void __launch_bounds__(CONVOLUTION_THREADS, CONVOLUTION_BLOCKS)
    convolve(Scalar* out, const Scalar* x, const float32* weight, const float32* bias, float32* states,
             const int* query_starts, const int* sources, const int* stores, i64 sequences, i64 x_width,
             i64 channels, i64 kept) {
  convolve_step<false>(
      {out, x, weight, bias, states, query_starts, sources, stores, sequences, x_width, channels, kept});
}
