// Puts the ranks' columns side by side on every rank. one_shot.cuh has the protocol.
//
// Shapes:  in items of VECTOR_BYTES if `has_vectors`, and else of 2 bytes. x is [rows, this rank's width] and out is
//          [rows, the sum of the widths], both contiguous. A width may be 0, as are those past the last rank.
// Launch:  each thread block takes `share` items of every rank, which fit a lane. Every rank must use the same grid and
//          share.
// Order:   no arithmetic. Elements are copied bit for bit.
// Speed:   the latency of a write to a peer, and then the links.
#include "one_shot.cuh"

namespace one_shot {

template <class Item>
__device__ void gather(const Round& round, const Item* x, Item* out, int rows, const int (&widths)[MAX_RANKS],
                       int share) {
  int own_width = 0, total_width = 0;
#pragma unroll
  for (int sender = 0; sender < MAX_RANKS; ++sender) {
    if (sender == round.rank) own_width = widths[sender];
    total_width += widths[sender];
  }
  const int first = blockIdx.x * share;
  for (int place = threadIdx.x; place < share && first + place < rows * own_width; place += blockDim.x) {
    round.send(place, x[first + place]);
  }
  round.meet();
  for (int place = threadIdx.x; place < share; place += blockDim.x) {
    const int index = first + place;
    // All loads come first, so that their latencies overlap.
    Item items[MAX_RANKS];
#pragma unroll
    for (int sender = 0; sender < MAX_RANKS; ++sender) {
      if (index < rows * widths[sender]) items[sender] = round.received<Item>(sender, place);
    }
    int column = 0;
#pragma unroll
    for (int sender = 0; sender < MAX_RANKS; ++sender) {
      const int width = widths[sender];
      if (index < rows * width) out[index / width * total_width + column + index % width] = items[sender];
      column += width;
    }
  }
}

}  // namespace one_shot

extern "C" __global__ void __launch_bounds__(one_shot::MOST_THREADS)
    one_shot_gather(char* inboxes, i64 inbox_bytes, i64 header_bytes, i64 lane_bytes, i64 rank, i64 ranks,
                    const unsigned* aborted, i64 share, const void* x, void* out, i64 rows, i64 has_vectors, i64 width0,
                    i64 width1, i64 width2, i64 width3, i64 width4, i64 width5, i64 width6, i64 width7) {
  one_shot::Round round{inboxes, inbox_bytes, header_bytes, lane_bytes, int(rank), int(ranks), aborted};
  if (!round.begin()) return;
  const int widths[] = {int(width0), int(width1), int(width2), int(width3),
                        int(width4), int(width5), int(width6), int(width7)};
  if (has_vectors) {
    using Item = Vector<VECTOR_BYTES / sizeof(float32), float32>;
    one_shot::gather(round, static_cast<const Item*>(x), static_cast<Item*>(out), rows, widths, share);
  } else {
    one_shot::gather(round, static_cast<const short*>(x), static_cast<short*>(out), rows, widths, share);
  }
}
