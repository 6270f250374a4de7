// What the .cu files use of CUDA C++, for a host compiler. threads.cpp runs the threads.
#pragma once

#include <math.h>

#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // Thread blocks run one at a time.

struct Dim3 {
  unsigned x, y, z;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

using Entry = void (*)(void** parameters);
void run_grid(Entry entry, Dim3 grid, unsigned threads, void** parameters);
unsigned long long exchange(unsigned mask, unsigned long long value, unsigned from_lane);
void __syncthreads();

template <class To, class From>
To same_bits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return same_bits<T>(exchange(mask, same_bits<unsigned long long>(value), threadIdx.x % 32 ^ distance));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32, from = lane < distance ? lane : lane - distance;
  return same_bits<T>(exchange(mask, same_bits<unsigned long long>(value), from));
}

inline unsigned atomicAdd(unsigned* to, unsigned value) { return std::exchange(*to, *to + value); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
// A GPU's arithmetic gives this one NaN, whose low bits are all set.
inline unsigned __float_as_uint(float x) { return x == x ? same_bits<unsigned>(x) : 0x7fffffffu; }
inline float half_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }

// Reads each parameter as the type that the kernel declares, as the driver does.
template <class... Types, std::size_t... I>
void unpack(void (*kernel)(Types...), void** parameters, std::index_sequence<I...>) {
  kernel(*static_cast<Types*>(parameters[I])...);
}

template <class... Types>
void unpack(void (*kernel)(Types...), void** parameters) {
  unpack(kernel, parameters, std::index_sequence_for<Types...>{});
}
