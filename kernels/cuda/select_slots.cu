// Keeps the `count` best positions of each token, exactly, and writes their slots in order of position.
//
// Shapes:  selected is contiguous [T, count]. scores is float32 [rows, stride], for the tokens from `first_token`, and
//          its rows are whole vectors. A token that sees no more than `count` positions needs no scores. The other
//          tensors are those of `Layout`. A row that is in no sequence gets only -1.
// Launch:  one thread block for each row of scores. Its number of threads is a power of two.
// Order:   that of ranking.cuh. Three histograms find the lowest score that is kept, 11 bits at a time. A last pass
//          keeps the higher scores, and the earliest of those that equal it. Counts are integers, so the order of the
//          atomic additions changes nothing.
// Speed:   four reads of a row by one multiprocessor, and its additions in shared memory.
#include "ranking.cuh"

constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, SCORES_AT_ONCE = 4;

// The lowest key that is kept, and how many of the positions with that key are.
struct LastKept {
  unsigned key, ties;
};

// Higher for a higher score. Positions from `seen` on get 0, which is below the key of minus infinity.
__device__ inline void load_keys(unsigned (&keys)[SCORES_AT_ONCE], const float32* scores, int first, int seen) {
  Vector<SCORES_AT_ONCE, float32> loaded = {};
  if (first < seen) loaded = load<SCORES_AT_ONCE>(scores + first);
#pragma unroll
  for (int i = 0; i < SCORES_AT_ONCE; ++i) keys[i] = first + i < seen ? rank_of(loaded.items, i) >> 32 : 0;
}

__device__ inline LastKept find_last_kept(const float32* scores, int seen, unsigned count) {
  __shared__ unsigned histogram[DIGITS];
  __shared__ LastKept found;
  // Until the last pass, `key` is the leading digits, and `ties` counts what is kept of the keys that start with them.
  LastKept last = {0, count};
#pragma unroll 1
  for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) histogram[digit] = 0;
    __syncthreads();
    for (int first = threadIdx.x * SCORES_AT_ONCE; first < seen; first += blockDim.x * SCORES_AT_ONCE) {
      unsigned keys[SCORES_AT_ONCE];
      load_keys(keys, scores, first, seen);
#pragma unroll
      for (const unsigned key : keys) {
        if (key >> shift >> DIGIT_BITS == last.key) atomicAdd(histogram + (key >> shift) % DIGITS, 1u);
      }
    }
    __syncthreads();
    // Threads take runs of digits, from the highest down.
    const int run = DIGITS / blockDim.x, highest = DIGITS - 1 - threadIdx.x * run;
    unsigned own = 0;
    for (int i = 0; i < run; ++i) own += histogram[highest - i];
    unsigned above = block_scan(own).before;
    if (above < last.ties && last.ties <= above + own) {
      int digit = highest;
      while (above + histogram[digit] < last.ties) above += histogram[digit--];
      found = {last.key << DIGIT_BITS | digit, last.ties - above};
    }
    __syncthreads();
    last = found;
  }
  return last;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    select_slots(int* selected, const float32* scores, const int* query_starts, const int* context_lens,
                 const int* table_starts, const int* block_tables, i64 sequences, i64 first_token, i64 stride,
                 i64 count) {
  const int token = first_token + blockIdx.x;
  int sequence = 0;
  for (int beyond = sequences; beyond - sequence > 1;) {
    const int middle = (sequence + beyond) / 2;
    if (query_starts[middle] <= token) {
      sequence = middle;
    } else {
      beyond = middle;
    }
  }
  const int later = query_starts[sequence + 1] - 1 - token, seen = later < 0 ? 0 : context_lens[sequence] - later;
  const int* table = block_tables + table_starts[sequence];
  const auto slot_of = [&](int position) { return table[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE; };
  selected += token * count;
  if (seen <= count) {
    for (int place = threadIdx.x; place < count; place += blockDim.x) {
      selected[place] = place < seen ? slot_of(place) : -1;
    }
    return;
  }

  scores += blockIdx.x * stride;
  const LastKept last = find_last_kept(scores, seen, count);
  // One scan counts the higher keys in its low half, and the ties in its high half.
  constexpr u64 TIE = 1ull << 32;
  u64 earlier = 0;
  for (int start = 0; start < seen; start += blockDim.x * SCORES_AT_ONCE) {
    const int first = start + threadIdx.x * SCORES_AT_ONCE;
    unsigned keys[SCORES_AT_ONCE];
    load_keys(keys, scores, first, seen);
    u64 own = 0;
#pragma unroll
    for (const unsigned key : keys) own += key == last.key ? TIE : key > last.key;
    const Scan<u64> scan = block_scan(own);
    unsigned higher = earlier + scan.before, ties = (earlier + scan.before) / TIE;
    earlier += scan.total;
#pragma unroll
    for (int i = 0; i < SCORES_AT_ONCE; ++i) {
      if (keys[i] > last.key || (keys[i] == last.key && ties < last.ties)) {
        selected[higher + (ties < last.ties ? ties : last.ties)] = slot_of(first + i);
      }
      higher += keys[i] > last.key;
      ties += keys[i] == last.key;
    }
  }
}
