// Replaces x with its sum over the ranks. one_shot.cuh has the protocol.
//
// Shapes:  x is `count` contiguous numbers at a multiple of VECTOR_BYTES, of float32 if `is_wide` and else of Scalar.
// Launch:  each thread block takes `share` vectors, which fit a lane. Every rank must use the same grid and share.
// Order:   in rank order and in float32, so every rank gets the same bits, whatever the batch. With `rounds_each`,
//          every partial sum is rounded to x's type, as when torch adds the ranks' tensors one by one.
// Speed:   the latency of a write to a peer, and then the links: a rank sends all of x to every peer.
#include "one_shot.cuh"

namespace one_shot {

template <class T>
__device__ void reduce(const Round& round, T* x, int count, int share, bool rounds_each) {
  constexpr int N = VECTOR_BYTES / sizeof(T);
  using Item = Vector<N, T>;
  const int first = blockIdx.x * share * N;
  for (int place = threadIdx.x; place < share && first + place * N < count; place += blockDim.x) {
    const int start = first + place * N;
    if (start + N <= count) {
      round.send(place, load<N>(x + start));
    } else {
      Item tail;
#pragma unroll
      for (int i = 0; i < N; ++i) tail.items[i] = start + i < count ? x[start + i] : T{};
      round.send(place, tail);
    }
  }
  round.meet();
  for (int place = threadIdx.x; place < share && first + place * N < count; place += blockDim.x) {
    // All loads come first, so that their latencies overlap.
    Item terms[MAX_RANKS];
#pragma unroll
    for (int sender = 0; sender < MAX_RANKS; ++sender) {
      if (sender < round.ranks) terms[sender] = round.received<Item>(sender, place);
    }
    Item total;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float sum = terms[0][i];
#pragma unroll
      for (int sender = 1; sender < MAX_RANKS; ++sender) {
        if (sender < round.ranks) sum += terms[sender][i];
        if (rounds_each) sum = T::round(sum).widen();
      }
      total.set(i, sum);
    }
    if (const int start = first + place * N; start + N <= count) {
      store(x + start, total);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (start + i < count) x[start + i] = total.items[i];
      }
    }
  }
}

}  // namespace one_shot

extern "C" __global__ void __launch_bounds__(one_shot::MOST_THREADS)
    one_shot_reduce(char* inboxes, i64 inbox_bytes, i64 header_bytes, i64 lane_bytes, i64 rank, i64 ranks,
                    const unsigned* aborted, i64 share, void* x, i64 count, i64 is_wide, i64 rounds_each) {
  one_shot::Round round{inboxes, inbox_bytes, header_bytes, lane_bytes, int(rank), int(ranks), aborted};
  if (!round.begin()) return;
  if (is_wide) {
    one_shot::reduce(round, static_cast<float32*>(x), count, share, false);
  } else {
    one_shot::reduce(round, static_cast<Scalar*>(x), count, share, rounds_each);
  }
}
