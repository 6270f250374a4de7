// One round of a one-shot collective: every rank writes to every rank's inbox, signals, waits, and reads its own inbox.
//
// Layout:  the inboxes are mapped side by side, in rank order. An inbox has a Channel for each thread block, and from
//          `header_bytes` on the lanes [CHANNELS, 2, ranks, lane_bytes]. A thread block deals only with the block of
//          the same index on each other rank, so calls of any size can follow each other.
// Order:   a block's writes come before its barrier, and so before the release of each flag. The acquire of each flag
//          comes before the next barrier, and so before the block's reads. Both have system scope.
// Reuse:   rounds take the two sets of lanes in turn. A rank writes round n + 2 only after it has seen every flag of
//          round n + 1, and a peer raises that flag only after its kernel of round n has ended.
// Graphs:  the round is counted on the device, so a replay needs no new arguments.
// Aborts:  a wait also polls a word in host memory. A channel that has seen that word set does nothing from then on, so
//          queued kernels end at once and send no garbage. The results are then meaningless.
#pragma once

#include "scalar.cuh"

#ifdef __CUDA_ARCH__
__device__ inline void release_flag(unsigned* flag, unsigned value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

__device__ inline unsigned acquire_flag(const unsigned* flag) {
  unsigned value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
#else
// For a host compiler, where ranks are threads that may outnumber the cores.
#include <sched.h>

inline void release_flag(unsigned* flag, unsigned value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

inline unsigned acquire_flag(const unsigned* flag) {
  sched_yield();
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
#endif

namespace one_shot {

constexpr int MAX_RANKS = 8;
constexpr int MOST_THREADS = 512;
// Each look at host memory crosses PCIe, so a wait of the usual length takes none.
constexpr unsigned SPINS_PER_LOOK = 1024;

struct alignas(128) Channel {
  unsigned arrived[2][MAX_RANKS];  // Written by the ranks.
  unsigned rounds, ended;          // Only for the inbox's owner.
};

struct Round {
  char* inboxes;
  i64 inbox_bytes, header_bytes, lane_bytes;
  int rank, ranks;
  const unsigned* aborted;
  unsigned number;

  __device__ Channel* channel(int owner) const {
    return reinterpret_cast<Channel*>(inboxes + owner * inbox_bytes) + blockIdx.x;
  }

  // Returns false after an abort. All threads of a block get the same answer.
  __device__ bool begin() {
    number = channel(rank)->rounds + 1;
    return !channel(rank)->ended;
  }

  template <class Item>
  __device__ Item* lane(int owner, int sender) const {
    const i64 index = (blockIdx.x * 2 + number % 2) * ranks + sender;
    return reinterpret_cast<Item*>(inboxes + owner * inbox_bytes + header_bytes + index * lane_bytes);
  }

  template <class Item>
  __device__ void send(int place, Item item) const {
    // Each rank starts with its next neighbour, so that the ranks do not all write to one GPU at a time.
    for (int step = 1; step <= ranks; ++step) {
      lane<Item>(rank + step - (rank + step < ranks ? 0 : ranks), rank)[place] = item;
    }
  }

  template <class Item>
  __device__ Item received(int sender, int place) const {
    return lane<Item>(rank, sender)[place];
  }

  // Every thread calls this, between its sends and its reads.
  __device__ void meet() const {
    __syncthreads();
    if (const int peer = threadIdx.x; peer < ranks) {
      Channel* own = channel(rank);
      release_flag(&channel(peer)->arrived[number % 2][rank], number);
      for (unsigned spins = 1; acquire_flag(&own->arrived[number % 2][peer]) != number; ++spins) {
        if (spins % SPINS_PER_LOOK == 0 && acquire_flag(aborted)) {
          release_flag(&own->ended, 1);
          break;
        }
      }
      if (peer == rank) own->rounds = number;
    }
    __syncthreads();
  }
};

}  // namespace one_shot
