// A stable sort of a step's choices by expert, as `sort_choices` in kernels/experts.py defines it, in one launch.
//
// Shapes:  experts and order are [choices], and starts is [count + 1].
// Launch:  grid.x is count + 1. A thread block finds the place of one expert's choices, and then puts them there.
// Speed:   launch latency. Every thread block reads every choice, so large steps are left to torch's sort.
#include "reduce.cuh"
#include "scalar.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    sort_choices(int* order, int* starts, const int* experts, i64 choices) {
  const int expert = blockIdx.x;
  int earlier = 0;
#pragma unroll 4
  for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) earlier += experts[choice] < expert;
  int place = block_reduce(earlier, [](int a, int b) { return a + b; });
  if (threadIdx.x == 0) starts[expert] = place;
#pragma unroll 1
  for (int first = 0; first < choices; first += blockDim.x) {
    const int choice = first + threadIdx.x, is_own = choice < choices && experts[choice] == expert;
    const Scan<int> own = block_scan(is_own);
    if (is_own) order[place + own.before] = choice;
    place += own.total;
  }
}
