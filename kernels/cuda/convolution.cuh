// A causal convolution of each channel by itself. kernels/recurrent.py defines the states and their layout.
//
// Shapes:  x is [T, x_width], weight is [K, C], bias is [C] or null, and out is [T, C]. states is [N, K - 1, C]. All
//          are contiguous, and any may hold more than 2^31 elements.
// Launch:  grid.x is S + ceil(T / ROWS_PER_BLOCK). Along grid.y there is a thread for each vector of channels.
//          Only a sequence's first K - 1 rows read its source. One of the first S thread blocks takes those rows, and
//          afterwards makes the store over the source, whichever row that store belongs to. The other thread blocks
//          take the remaining rows and read no state, so thread blocks may run in any order.
// Order:   one float32 sum for each output, oldest input first; then the bias; then one rounding.
// Speed:   memory bandwidth, or launch latency in decode. An input's later readings come from cache.
#pragma once
#include "gate.cuh"

constexpr int ROWS_PER_BLOCK = 8;
constexpr int CONVOLUTION_THREADS = 128;
// For each multiprocessor. Left to choose, the assembler aims for more on sm_100, and spills registers.
constexpr int CONVOLUTION_BLOCKS = 6;

struct ConvolutionStep {
  Scalar* out;
  const Scalar* x;
  const float32 *weight, *bias;
  float32* states;
  const int *query_starts, *sources, *stores;
  i64 sequences, x_width, channels, kept;
};

// One thread's N channels of one sequence.
template <int N, bool GATED>
struct Channels {
  using Floats = Vector<N, float32>;
  const ConvolutionStep& step;
  int channel, start, source;

  __device__ float32* state_row(int state, int index) const {
    return step.states + (state * step.kept + index) * step.channels + channel;
  }

  // Rows before the sequence's first come from its source.
  __device__ Floats input(int row) const {
    if (row < start) return source < 0 ? Floats{} : load<N>(state_row(source, row - start + step.kept));
    const Scalar* at = step.x + row * step.x_width + channel;
    const Vector<N> first = load<N>(at), last = GATED ? load<N>(at + 2 * step.channels) : first;
    Floats result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, GATED ? first[i] * last[i] : first[i]);
    return result;
  }

  // Ascending, so that a store over the source reads each of its rows before it overwrites that row.
  __device__ void store_state(int row, int state) const {
#pragma unroll 1
    for (int index = 0; index < step.kept; ++index) store(state_row(state, index), input(row + 1 - step.kept + index));
  }

  // Leaves out a store over the source.
  __device__ void compute(int row) const {
    float sums[N] = {};
#pragma unroll 1
    for (int tap = 0; tap <= step.kept; ++tap) {
      const Floats value = input(row - step.kept + tap), weight = load<N>(step.weight + tap * step.channels + channel);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] = fmaf(value[i], weight[i], sums[i]);
    }
    const Floats bias = step.bias ? load<N>(step.bias + channel) : Floats{};
    Vector<N> result = GATED ? load<N>(step.x + row * step.x_width + step.channels + channel) : Vector<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) result.set(i, GATED ? result[i] * (sums[i] + bias[i]) : silu_of(sums[i] + bias[i]));
    store(step.out + row * step.channels + channel, result);
    const int state = step.stores[row];
    if (state >= 0 && state != source) store_state(row, state);
  }
};

// The row that stores over the source, or -1. A whole warp must call.
__device__ inline int row_that_overwrites(const int* stores, int start, int stop, int source) {
  int found = -1;
#pragma unroll 4
  for (int row = start + threadIdx.x % WARP; source >= 0 && row < stop; row += WARP) {
    if (stores[row] == source) found = row;
  }
  return warp_reduce(found, [](int a, int b) { return a > b ? a : b; });
}

// The last sequence that starts at or before the row. Sequences with no rows start where the next one does.
__device__ inline int sequence_of(const int* query_starts, int sequences, int row) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (query_starts[middle] <= row ? low : high) = middle;
  }
  return low;
}

template <int N, bool GATED>
__device__ void convolve_block(const ConvolutionStep& step) {
  const int first_channel = (blockIdx.y * blockDim.x + threadIdx.x) * N, stride = gridDim.y * blockDim.x * N;
  if (blockIdx.x < step.sequences) {
    const int start = step.query_starts[blockIdx.x], stop = step.query_starts[blockIdx.x + 1];
    const int source = step.sources[blockIdx.x], overwrites = row_that_overwrites(step.stores, start, stop, source);
#pragma unroll 1
    for (int channel = first_channel; channel < step.channels; channel += stride) {
      const Channels<N, GATED> channels{step, channel, start, source};
#pragma unroll 1
      for (int row = start; row < stop && row < start + step.kept; ++row) channels.compute(row);
      if (overwrites >= 0) channels.store_state(overwrites, source);
    }
    return;
  }
  const int first_row = (blockIdx.x - step.sequences) * ROWS_PER_BLOCK, stop = step.query_starts[step.sequences];
  int sequence = sequence_of(step.query_starts, step.sequences, first_row);
#pragma unroll 1
  for (int row = first_row; row < stop && row < first_row + ROWS_PER_BLOCK; ++row) {
    while (step.query_starts[sequence + 1] <= row) ++sequence;
    const int start = step.query_starts[sequence];
    if (row < start + step.kept) continue;
#pragma unroll 1
    for (int channel = first_channel; channel < step.channels; channel += stride) {
      Channels<N, GATED>{step, channel, start, step.sources[sequence]}.compute(row);
    }
  }
}

template <bool GATED>
__device__ void convolve_step(const ConvolutionStep& step) {
  if (fits_vectors(step.channels, step.out, step.weight, step.bias, step.states) &&
      fits_vectors(step.x_width, step.x)) {
    convolve_block<VECTOR_ITEMS, GATED>(step);
  } else {
    convolve_block<1, GATED>(step);
  }
}
