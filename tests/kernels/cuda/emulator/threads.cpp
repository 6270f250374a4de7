// Runs a grid's threads as coroutines on one host thread.
//
// Each warp runs as far as it can before the next one starts, and the order of the warps flips from one thread block
// to the next. So a missing __syncthreads gives a wrong result, and a divergent barrier or shuffle aborts.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "device.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

// If not zero, only this many thread blocks run at each end of grid.x.
extern "C" {
unsigned grid_ends;
}

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10;
enum class Stop { shuffle, barrier, end };

struct Thread {
  void* resume_at[5];
  bool started;
  Stop stop;
};

Thread threads[MAX_THREADS];
alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
void* scheduler[5];
unsigned long long offered[WARP], published[WARP];
Entry current_entry;
void** current_parameters;

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "Emulated GPU: %s in thread block (%u, %u).\n", fault, blockIdx.x, blockIdx.y);
  std::abort();
}

// The builtins, because swapcontext makes a system call at every switch.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void suspend(Stop stop) {
  threads[threadIdx.x].stop = stop;
  if (!__builtin_setjmp(threads[threadIdx.x].resume_at)) jump(scheduler);
}

void thread_main() {
  for (;;) {
    current_entry(current_parameters);
    suspend(Stop::end);
  }
}

void start(unsigned index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, STACK_BYTES};
  makecontext(&context, thread_main, 0);
  threads[index].started = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned index) {
  threadIdx = {index, 0, 0};
  if (__builtin_setjmp(scheduler)) return;
  if (!threads[index].started) start(index);
  jump(threads[index].resume_at);
}

Stop run_warp(unsigned warp) {
  const Thread* lanes = threads + warp * WARP;
  do {
    for (unsigned lane = 0; lane < WARP; ++lane) {
      resume(warp * WARP + lane);
      require(lanes[lane].stop == lanes[0].stop, "a warp diverged at a shuffle or a barrier");
    }
    std::copy_n(offered, WARP, published);
  } while (lanes[0].stop == Stop::shuffle);
  return lanes[0].stop;
}

void run_block() {
  static bool backwards;
  backwards = !backwards;
  const unsigned warps = blockDim.x / WARP;
  for (unsigned ended = 0; ended < warps;) {
    for (unsigned i = 0; i < warps; ++i) ended += run_warp(backwards ? warps - 1 - i : i) == Stop::end;
    require(ended == 0 || ended == warps, "some warps ended while others waited at a barrier");
  }
}

}  // namespace

void __syncthreads() { suspend(Stop::barrier); }

unsigned long long exchange(unsigned mask, unsigned long long value, unsigned from_lane) {
  require(mask == ~0u && from_lane < WARP, "a shuffle is not over one whole warp");
  offered[threadIdx.x % WARP] = value;
  suspend(Stop::shuffle);
  return published[from_lane];
}

void run_grid(Entry entry, Dim3 grid, unsigned thread_count, void** parameters) {
  require(thread_count > 0 && thread_count <= MAX_THREADS && thread_count % WARP == 0, "a bad number of threads");
  current_entry = entry;
  current_parameters = parameters;
  gridDim = grid;
  blockDim = {thread_count, 1, 1};
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!grid_ends || blockIdx.x < grid_ends || grid.x - blockIdx.x <= grid_ends) run_block();
    }
  }
}
