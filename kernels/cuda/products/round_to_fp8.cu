// Rounds activations to E4M3, with a scale for each token, or for each token and group of columns.
//
// Shapes:  x is [tokens, width], codes is [T, width], and scales is float32 [groups, T]. All are contiguous.
//          Zeros stand for the rows from `tokens` on. `group` is 0 or 128.
// Launch:  grid.x is T. With groups, grid.y covers the row, a vector for each thread; without, grid.y is 1.
// Order:   a scale is its numbers' greatest magnitude over 448. A maximum has no order, and no token sees another.
//          NaN or infinity makes the scale NaN or infinite, so it reaches the product.
// Speed:   the bandwidth. Without groups a row is read twice, the second time from the cache.
#include "cached.cuh"
#include "reduce.cuh"

// As integers, magnitudes keep their order, and NaN is the greatest.
struct GreaterMagnitude {
  __device__ unsigned operator()(unsigned a, unsigned b) const { return a > b ? a : b; }
};

// Zeros stand for the columns from `width` on.
__device__ inline Vector<VECTOR_ITEMS> load_unrounded(const Scalar* x, int column, int width, bool whole) {
  if (whole && column < width) return load<VECTOR_ITEMS>(x + column);
  Vector<VECTOR_ITEMS> numbers = {};
#pragma unroll
  for (int i = 0; i < VECTOR_ITEMS; ++i) {
    if (column + i < width) numbers.items[i] = x[column + i];
  }
  return numbers;
}

__device__ inline unsigned greatest_magnitude(Vector<VECTOR_ITEMS> numbers) {
  // The floor of 2^-100 keeps 448 over the result finite, for a row of zeros too.
  unsigned greatest = (127 - 100) << 23;
#pragma unroll
  for (int i = 0; i < VECTOR_ITEMS; ++i) greatest = GreaterMagnitude()(greatest, __float_as_uint(numbers[i]) & ~0u >> 1);
  return greatest;
}

__device__ inline void store_rounded(float8* to, Vector<VECTOR_ITEMS> numbers, float factor, int left, bool whole) {
  Vector<VECTOR_ITEMS, float8> codes;
#pragma unroll
  for (int i = 0; i < VECTOR_ITEMS; i += 2) {
    const float low = numbers[i] * factor, high = numbers[i + 1] * factor;
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    codes.items[i].bits = pair, codes.items[i + 1].bits = pair >> 8;
#else
    codes.set(i, low), codes.set(i + 1, high);
#endif
  }
  if (whole) return store(to, codes);
#pragma unroll
  for (int i = 0; i < VECTOR_ITEMS; ++i) {
    if (i < left) to[i] = codes.items[i];
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    round_to_fp8(float8* codes, float* scales, const Scalar* x, i64 tokens, i64 width, i64 group) {
  const bool whole = fits_vectors(width, x, codes);
  const int read = blockIdx.x < tokens ? width : 0;
  x += blockIdx.x * i64(read), codes += blockIdx.x * width, scales += blockIdx.x;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR_ITEMS, stride = blockDim.x * VECTOR_ITEMS;
  if (group) {
    const Vector<VECTOR_ITEMS> numbers = load_unrounded(x, first, read, whole);
    unsigned greatest = greatest_magnitude(numbers);
    for (int distance = int(group) / VECTOR_ITEMS / 2; distance > 0; distance /= 2) {
      greatest = GreaterMagnitude()(greatest, __shfl_xor_sync(ALL_LANES, greatest, distance));
    }
    if (first >= width) return;
    if (first % int(group) == 0) scales[i64(first / int(group)) * gridDim.x] = __uint_as_float(greatest) / 448;
    return store_rounded(codes + first, numbers, 448 / __uint_as_float(greatest), width - first, whole);
  }
  unsigned greatest = 0;
  for (int column = first; column < width; column += stride) {
    greatest = GreaterMagnitude()(greatest, greatest_magnitude(load_unrounded(x, column, read, whole)));
  }
  const float largest = __uint_as_float(block_reduce(greatest, GreaterMagnitude()));
  if (first == 0) *scales = largest / 448;
  for (int column = first; column < width; column += stride) {
    store_rounded(codes + column, load_unrounded(x, column, read, whole), 448 / largest, width - column, whole);
  }
}
