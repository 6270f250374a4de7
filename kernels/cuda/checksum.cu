// Partial sums of a checksum: the sum, modulo 2^64, of each 64-bit word scrambled together with its place.
//
// Shapes:  pairs is `count` pairs of words, at a multiple of 16 bytes. sums has a word for each thread block, and may
//          be in host memory.
// Launch:  any number of thread blocks. None waits for another.
// Order:   integer sums, so every launch gives the same total. Scrambling is a bijection, so a change within one word
//          always changes the total. Any other change, such as a swap, is missed about once in 2^64 times.
// Speed:   memory bandwidth.
#include "reduce.cuh"
#include "scalar.cuh"

struct alignas(16) WordPair {
  u64 first, second;
};

// As in checksum.py. Every factor is odd.
__device__ inline u64 scramble_word(u64 word, u64 place) {
  word += (place + 1) * 0x9e3779b97f4a7c15ull;
  word = (word ^ word >> 32) * 0xbf58476d1ce4e5b9ull;
  word = (word ^ word >> 32) * 0x94d049bb133111ebull;
  return word ^ word >> 32;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) checksum(u64* sums, const WordPair* pairs, i64 count) {
  u64 sum = 0;
#pragma unroll 4
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += i64(gridDim.x) * blockDim.x) {
    const WordPair pair = pairs[i];
    sum += scramble_word(pair.first, 2 * i) + scramble_word(pair.second, 2 * i + 1);
  }
  sum = block_reduce(sum, [](u64 a, u64 b) { return a + b; });
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
