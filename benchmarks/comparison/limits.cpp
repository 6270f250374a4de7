// Prints the most GB/s that all cores can read from memory, and their GFLOP/s in float32 multiply-adds or in
// bfloat16 dot products, whichever is more.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#ifdef __AVX512F__
typedef float Vec __attribute__((vector_size(64)));
#else
typedef float Vec __attribute__((vector_size(32)));
#endif

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    const double started = omp_get_wtime();
#pragma omp parallel
    work(omp_get_thread_num());
    best = std::min(best, omp_get_wtime() - started);
  }
  return best;
}

int main() {
  const long threads = omp_get_max_threads(), streams = 3, rounds = 20'000'000;
  // Not a power of two, or the streams would fight over the same cache sets.
  const long line = 64 / sizeof(Vec), each = 750'019 * line;
  const size_t bytes = threads * streams * each * sizeof(Vec);
  Vec* data = static_cast<Vec*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (data == MAP_FAILED) return 1;
  madvise(data, bytes, MADV_HUGEPAGE);
  std::memset(data, 0, bytes);
  volatile float sink;

  double reading = 1e9;
  for (const long lead : {0, 12, 32}) {
    reading = std::min(reading, best_seconds([&](long thread) {
      Vec sums[streams] = {};
      for (long i = 0; i < each; i += line) {
        for (long s = 0; s < streams; ++s) {
          const Vec* at = data + (thread * streams + s) * each + i;
          __builtin_prefetch(at + lead * line);
          sums[s] += *at;
        }
      }
      for (const Vec& sum : sums) sink = sum[0];
    }));
  }
  double multiplying = best_seconds([&](long) {
    Vec sums[12], factor = data[0];
    for (int s = 0; s < 12; ++s) sums[s] = data[s + 1];
    for (long i = 0; i < rounds; ++i) {
#pragma GCC unroll 12
      for (int s = 0; s < 12; ++s) sums[s] = sums[s] * factor + factor;
    }
    Vec total{};
    for (const Vec& sum : sums) total += sum;
    for (size_t lane = 0; lane < sizeof(Vec) / 4; ++lane) sink = total[lane];
  });
#ifdef __AVX512BF16__
  // Each does twice the work. A dot product's latency is longer, so it takes more sums to fill the pipes.
  multiplying = std::min(multiplying, best_seconds([&](long) {
    Vec sums[24] = {}, factor = data[0];
    for (long i = 0; i < rounds / 4; ++i) {
#pragma GCC unroll 24
      for (int s = 0; s < 24; ++s) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[s]) : "v"(factor));
    }
  }));
#endif
  std::printf("%f %f\n", bytes / reading / 1e9, threads * rounds * 12 * 2 * (sizeof(Vec) / 4) / multiplying / 1e9);
}
