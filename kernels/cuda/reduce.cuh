// Reductions over a thread block of whole warps. Every thread must make each call, and every thread gets the result.
#pragma once

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <class T, class Combine>
__device__ inline T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Zero must be the identity of `combine`. The order is a fixed tree: over each warp's lanes, then over the warps.
template <class T, class Combine>
__device__ inline T block_reduce(T value, Combine combine) {
  __shared__ T partials[MAX_THREADS / WARP];
  const unsigned lane = threadIdx.x % WARP;
  value = warp_reduce(value, combine);
  if (lane == 0) partials[threadIdx.x / WARP] = value;
  __syncthreads();
  value = lane < blockDim.x / WARP ? partials[lane] : T(0);
  __syncthreads();  // A fast warp's next call would overwrite what a slow one has yet to read.
  return warp_reduce(value, combine);
}

template <class T>
struct Scan {
  T before;  // the sum over the threads with lower indices
  T total;
};

template <class T>
__device__ inline Scan<T> block_scan(T value) {
  __shared__ T partials[MAX_THREADS / WARP];
  const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  T running = value;
#pragma unroll
  for (unsigned distance = 1; distance < WARP; distance *= 2) {
    const T lower = __shfl_up_sync(ALL_LANES, running, distance);
    if (lane >= distance) running += lower;
  }
  if (lane == WARP - 1) partials[warp] = running;
  __syncthreads();
  const T partial = lane < blockDim.x / WARP ? partials[lane] : T(0);
  __syncthreads();
  const auto add = [](T a, T b) { return a + b; };
  return {warp_reduce(lane < warp ? partial : T(0), add) + running - value, warp_reduce(partial, add)};
}
