// The recurrence of Gated DeltaNet and of Mamba-2. kernels/ops.py defines both, and kernels/recurrent.py the layout.
//
// Shapes:  convolved is [T, C], projected is [T, C + H * Dv + H for each scalar], out is [T, H * Dv], and states is
//          [N, H, Dk, Dv]. All are contiguous, and any may hold more than 2^31 elements. Dk is at most MAX_KEY_SIZE.
// Launch:  grid.x is S, with SCAN_THREADS threads. A state's columns are independent, so grid.y has a thread block for
//          each tile of each head's columns. A thread keeps 16 rows of 4, 2 or 1 columns in registers for the whole
//          sequence. The 8, 16 or 32 threads that share those columns are in one warp, so a token needs no barrier. A
//          thread reads and stores only its own part of a state, so a sequence may store over its source.
// Order:   a token at a time, in float32. A thread sums its rows in ascending order, and a fixed tree joins the
//          threads. Which rows a thread has depends on Dk alone, so no bit depends on how many columns it has.
// Speed:   in decode, the bandwidth for reading and storing the states. In prefill, one warp's multiply-adds, since a
//          sequence's tokens are serial. With fewer columns a warp has fewer of those, and more of the GPU works. Inputs
//          pass through shared memory several tokens at a time, to spread the latency of reading them.
#pragma once
#include "gate.cuh"

constexpr int SCAN_THREADS = 128;
// For each multiprocessor. Left to choose, the assembler aims for more, and spills registers on sm_80.
constexpr int SCAN_BLOCKS = 2;
constexpr int MAX_OWN_COLUMNS = 4, RUN_ROWS = 4, OWN_RUNS = 4, OWN_ROWS = OWN_RUNS * RUN_ROWS;
constexpr int MIN_SHARERS = 8, MAX_KEY_SIZE = WARP * OWN_ROWS;
constexpr int STAGED_TOKENS = 16;  // with MIN_SHARERS; larger keys leave room for fewer
constexpr int MAX_TILE_COLUMNS = SCAN_THREADS / MIN_SHARERS * MAX_OWN_COLUMNS;

using Quad = Vector<4, float32>;

struct ScanStep {
  const Scalar *convolved, *projected;
  float32* states;
  const int *query_starts, *sources, *stores;
  i64 heads, skipped_heads, per_group, key_size, value_size, projected_width, own_columns;
};

// A token turns a state into decay * state + outer(key, input), where input = gain * (value - recall * key @ state).
struct TokenFactors {
  float decay, gain, recall, query_scale;
};

// Keys and queries are padded with zeros to a whole number of rows for each thread, and values to a whole tile.
struct alignas(VECTOR_BYTES) StagedTokens {
  float32 queries[STAGED_TOKENS * MIN_SHARERS * OWN_ROWS], keys[STAGED_TOKENS * MIN_SHARERS * OWN_ROWS];
  float32 values[STAGED_TOKENS][MAX_TILE_COLUMNS], results[STAGED_TOKENS][MAX_TILE_COLUMNS];
  TokenFactors factors[STAGED_TOKENS];
  int stores[STAGED_TOKENS];
};

__device__ inline float softplus_of(float x) { return x > 20 ? x : log1pf(expf(x)); }

// One thread's part of a head's state. Its runs of rows alternate with those of the other sharers, so that a warp
// reads a staged key with no bank conflict. Neighbouring lanes have neighbouring columns.
template <int OWN_COLUMNS>
struct StatePart {
  using Columns = Vector<OWN_COLUMNS, float32>;
  int sharers, sharer;
  float cells[OWN_ROWS][OWN_COLUMNS];

  __device__ int row_of(int i) const { return (i / RUN_ROWS * sharers + sharer) * RUN_ROWS + i % RUN_ROWS; }

  // `at` is this thread's first column in the state's first row, and `columns` counts from there to the row's end.
  template <bool STORES>
  __device__ void copy(float32* at, int rows, int width, int columns, bool aligned) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      if (row_of(i) >= rows || columns <= 0) continue;
      float32* row = at + row_of(i) * width;
      Columns own;
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) own.set(j, cells[i][j]);
      if (aligned) {
        STORES ? store(row, own) : void(own = load<OWN_COLUMNS>(row));
      } else {
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j) {
          if (j < columns) STORES ? row[j] = own.items[j] : own.items[j] = row[j];
        }
      }
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) cells[i][j] = own[j];
    }
  }

  // vector @ state, for this thread's columns. A whole warp must call.
  __device__ Columns product(const float32* vector) const {
    Columns sums{};
#pragma unroll
    for (int run = 0; run < OWN_ROWS; run += RUN_ROWS) {
      const Quad terms = load<RUN_ROWS>(vector + row_of(run));
#pragma unroll
      for (int i = 0; i < RUN_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j) sums.set(j, fmaf(terms[i], cells[run + i][j], sums[j]));
      }
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      if (distance < WARP / MIN_SHARERS && distance * sharers < WARP) break;
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) sums.set(j, sums[j] + __shfl_xor_sync(ALL_LANES, sums[j], distance));
    }
    return sums;
  }

  __device__ void advance(float decay, const float32* key, Columns input) {
#pragma unroll
    for (int run = 0; run < OWN_ROWS; run += RUN_ROWS) {
      const Quad terms = load<RUN_ROWS>(key + row_of(run));
#pragma unroll
      for (int i = 0; i < RUN_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j) cells[run + i][j] = fmaf(terms[i], input[j], cells[run + i][j] * decay);
      }
    }
  }
};

// A Rule has:
//   RECALLS, which is false if `recall` is always zero;
//   factors(head, scalars, query, key), where `scalars` points to the head's first scalar in `projected`;
//   finish(index, head, result, value, gate), which writes element `index` of the output.
template <int OWN_COLUMNS, class Rule>
__device__ void scan_columns(const ScanStep& step, const Rule& rule, StagedTokens& staged) {
  using Columns = Vector<OWN_COLUMNS, float32>;
  constexpr int TILE_COLUMNS = SCAN_THREADS / MIN_SHARERS * OWN_COLUMNS;
  const int start = step.query_starts[blockIdx.x], stop = step.query_starts[blockIdx.x + 1];
  if (start == stop) return;

  const int key_size = step.key_size, value_size = step.value_size, heads = step.heads, per_group = step.per_group;
  // A power of two, written as a shift so that dividing by it is a shift too.
  int doublings = 0;
  while (MIN_SHARERS * OWN_ROWS << doublings < key_size) ++doublings;
  const int padded_keys = MIN_SHARERS * OWN_ROWS << doublings, tile_columns = TILE_COLUMNS >> doublings;
  const int tiles = gridDim.y / heads, head = blockIdx.y / tiles, tile_start = blockIdx.y % tiles * tile_columns;
  const int lanes_across = WARP / MIN_SHARERS >> doublings, lane = threadIdx.x % WARP;
  const int warp_column = threadIdx.x / WARP * lanes_across * OWN_COLUMNS;
  const int column = warp_column + lane % lanes_across * OWN_COLUMNS, columns_left = value_size - tile_start;

  const int skipped = step.skipped_heads, keys_width = ((skipped + heads - 1) / per_group + 1) * key_size;
  const int values_width = heads * value_size, tile_offset = head * value_size + tile_start;
  const i64 channels = 2 * keys_width + values_width;
  const Scalar* queries = step.convolved + (skipped + head) / per_group * key_size;

  const i64 head_cells = step.key_size * value_size;
  float32* own_cells = step.states + head * head_cells + tile_start + column;
  const bool aligned = value_size % OWN_COLUMNS == 0 && reinterpret_cast<u64>(step.states) % VECTOR_BYTES == 0;
  const int own_left = columns_left - column;
  StatePart<OWN_COLUMNS> part{MIN_SHARERS << doublings, lane / lanes_across, {}};
  if (const int source = step.sources[blockIdx.x]; source >= 0) {
    part.template copy<false>(own_cells + source * head_cells * heads, key_size, value_size, own_left, aligned);
  }

#pragma unroll 1
  for (i64 first = start; first < stop; first += STAGED_TOKENS >> doublings) {
    const int tokens = stop - first < STAGED_TOKENS >> doublings ? stop - first : STAGED_TOKENS >> doublings;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < tokens * padded_keys; i += SCAN_THREADS) {
      const int row = i & (padded_keys - 1);
      const Scalar* at = queries + (first + (i / (MIN_SHARERS * OWN_ROWS) >> doublings)) * channels + row;
      staged.queries[i].value = row < key_size ? at[0].widen() : 0;
      staged.keys[i].value = row < key_size ? at[keys_width].widen() : 0;
    }
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < tokens * TILE_COLUMNS; i += SCAN_THREADS) {
      const int token = i / TILE_COLUMNS, j = i % TILE_COLUMNS;
      const i64 at = (first + token) * channels + 2 * keys_width + tile_offset + j;
      staged.values[token][j].value = j < tile_columns && j < columns_left ? step.convolved[at].widen() : 0;
    }
    __syncthreads();
    {
      // MIN_SHARERS threads for each token. Spare threads repeat the last token, because shuffles take a whole warp.
      const int own = threadIdx.x / MIN_SHARERS, token = own < tokens ? own : tokens - 1;
      const Scalar* scalars = step.projected + (first + token) * step.projected_width + channels + values_width + head;
      const TokenFactors factors =
          rule.factors(head, scalars, staged.queries + token * padded_keys, staged.keys + token * padded_keys);
      if (threadIdx.x % MIN_SHARERS == 0) {
        staged.factors[own] = factors;
        staged.stores[own] = step.stores[first + token];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; warp_column < columns_left && token < tokens; ++token) {
      const TokenFactors factors = staged.factors[token];
      const float32* key = staged.keys + token * padded_keys;
      Columns input = load<OWN_COLUMNS>(staged.values[token] + column);
      const Columns recalled = Rule::RECALLS ? part.product(key) : Columns{};
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) {
        input.set(j, factors.gain * (Rule::RECALLS ? fmaf(-factors.recall, recalled[j], input[j]) : input[j]));
      }
      part.advance(factors.decay, key, input);
      const Columns result = part.product(staged.queries + token * padded_keys);
      if (part.sharer == 0) store(staged.results[token] + column, result);
      if (const int state = staged.stores[token]; state >= 0) {
        part.template copy<true>(own_cells + state * head_cells * heads, key_size, value_size, own_left, aligned);
      }
    }
    __syncthreads();
    // A thread reads only the values that it staged, so the next tokens' staging needs no barrier before it.
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < tokens * TILE_COLUMNS; i += SCAN_THREADS) {
      const int token = i / TILE_COLUMNS, j = i % TILE_COLUMNS;
      if (j >= tile_columns || j >= columns_left) continue;
      const Scalar* gate = step.projected + (first + token) * step.projected_width + channels + tile_offset + j;
      const float result = staged.results[token][j].value * staged.factors[token].query_scale;
      rule.finish((first + token) * values_width + tile_offset + j, head, result, staged.values[token][j].value, gate);
    }
  }
}

template <class Rule>
__device__ void scan_sequence(const ScanStep& step, const Rule& rule) {
  __shared__ StagedTokens staged;
  if (step.own_columns == MAX_OWN_COLUMNS) return scan_columns<MAX_OWN_COLUMNS>(step, rule, staged);
  step.own_columns == 2 ? scan_columns<2>(step, rule, staged) : scan_columns<1>(step, rule, staged);
}
