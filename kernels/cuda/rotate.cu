// Rotates the last `turned` elements of each head in place.
//
// Shapes:  x is [T, H, D], with `stride` elements from one token to the next; cos_sin is float32 [positions, turned],
//          cosines first; positions is [T].
// Launch:  one thread block for each token. A thread owns both elements of a pair, so it needs no barrier.
// Order:   see rotation.cuh.
// Speed:   memory bandwidth, or launch latency in decode.
#include "reduce.cuh"
#include "rotation.cuh"

template <int N>
__device__ void rotate_token(Scalar* x, const float32* cos_sin, int heads, int head_size, int half) {
  for (int pair = threadIdx.x * N; pair < heads * half; pair += blockDim.x * N) {
    Scalar* at = x + pair / half * head_size + pair % half;
    Vector<N> first = load<N>(at), second = load<N>(at + half);
    rotate_pairs(first, second, cos_sin + pair % half, half);
    store(at, first);
    store(at + half, second);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    rotate(Scalar* x, const float32* cos_sin, const int* positions, i64 stride, i64 heads, i64 head_size, i64 turned) {
  x += blockIdx.x * stride + head_size - turned;
  cos_sin += positions[blockIdx.x] * turned;
  if (fits_vectors(turned / 2 | head_size, x, cos_sin)) {
    rotate_token<VECTOR_ITEMS>(x, cos_sin, heads, head_size, turned / 2);
  } else {
    rotate_token<1>(x, cos_sin, heads, head_size, turned / 2);
  }
}
