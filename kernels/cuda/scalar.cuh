// The element types, and loads and stores of several elements at once. SCALAR is set on the compiler's command line.
// Nothing here includes a CUDA header: NVRTC has none of its own, and users need not have the toolkit.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

#ifdef __CUDA_ARCH__
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct float32 {
  float value;
  __device__ float widen() const { return value; }
  __device__ static float32 round(float x) { return {x}; }
};

struct float16 {
  unsigned short bits;
  __device__ float widen() const { return half_to_float(bits); }
  __device__ static float16 round(float x) { return {float_to_half(x)}; }
};

struct bfloat16 {
  unsigned short bits;
  __device__ float widen() const { return __uint_as_float(unsigned(bits) << 16); }
  __device__ static bfloat16 round(float x) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
#else
    // To nearest, ties to even. The carry would turn the GPU's NaN, 0x7fffffff, into minus zero.
    const unsigned wide = __float_as_uint(x);
    return {static_cast<unsigned short>(x != x ? 0x7fffu : (wide + 0x7fffu + (wide >> 16 & 1)) >> 16)};
#endif
  }
};

using Scalar = SCALAR;

constexpr int VECTOR_BYTES = 16;
constexpr int VECTOR_ITEMS = VECTOR_BYTES / sizeof(Scalar);

// The alignment is what lets the compiler move a whole vector in one instruction.
template <int N, class T = Scalar>
struct alignas(N * sizeof(T) < VECTOR_BYTES ? N * sizeof(T) : VECTOR_BYTES) Vector {
  T items[N];
  __device__ float operator[](int i) const { return items[i].widen(); }
  __device__ void set(int i, float x) { items[i] = T::round(x); }
};

template <int N, class T>
__device__ inline Vector<N, T> load(const T* from) {
  return *reinterpret_cast<const Vector<N, T>*>(from);
}

template <int N, class T>
__device__ inline void store(T* to, Vector<N, T> vector) {
  *reinterpret_cast<Vector<N, T>*>(to) = vector;
}

// Whether rows of this width, at these addresses, are made of whole aligned vectors.
template <class... T>
__device__ inline bool fits_vectors(i64 width, const T*... pointers) {
  return width % VECTOR_ITEMS == 0 && (reinterpret_cast<u64>(pointers) | ...) % VECTOR_BYTES == 0;
}
